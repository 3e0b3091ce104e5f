//! A transcript as plain text or as subtitles.

use std::fmt::{self, Display, Formatter};

use millrace_tasks::transcribe::{Segment, Transcript};

pub enum Plain {
    Text(Transcript),
    Srt(Transcript),
    Vtt(Transcript),
}

impl Display for Plain {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(transcript) => writeln!(f, "{}", transcript.text().trim()),
            Self::Srt(transcript) => (1..).zip(cues(transcript)).try_for_each(|(number, (segment, line))| {
                // SubRip has no escapes, and an arrow would be read as another cue's.
                let line = if line.contains("-->") { line.replace("->", "→") } else { line };
                writeln!(f, "{number}\n{}\n{line}\n", times(segment, ','))
            }),
            Self::Vtt(transcript) => {
                f.write_str("WEBVTT\n\n")?;
                cues(transcript).try_for_each(|(segment, line)| {
                    let line = line.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
                    writeln!(f, "{}\n{line}\n", times(segment, '.'))
                })
            }
        }
    }
}

/// Each has its text on one line, since an empty line would end it.
fn cues(transcript: &Transcript) -> impl Iterator<Item = (&Segment, String)> {
    let cues = transcript.segments.iter().map(|segment| (segment, segment.text.trim().replace(['\n', '\r'], " ")));
    cues.filter(|(_, line)| !line.is_empty())
}

fn times(segment: &Segment, point: char) -> String {
    let clock = |seconds: f64| {
        let millis = (seconds * 1000.0).round() as u64;
        let (hours, minutes, seconds) = (millis / 3_600_000, millis / 60_000 % 60, millis / 1000 % 60);
        format!("{hours:02}:{minutes:02}:{seconds:02}{point}{:03}", millis % 1000)
    };
    format!("{} --> {}", clock(segment.start), clock(segment.end))
}
