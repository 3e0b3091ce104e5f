//! Files that ffmpeg writes must read as ffmpeg reads them, and damaged ones must be refused.

use std::f64::consts::TAU;
use std::fs;
use std::process::Command;
use std::sync::OnceLock;

use millrace_audio::Recording;
use millrace_ir::{ErrorKind, Result, heap};
use tempfile::TempDir;

const RATE: u32 = 16_000;
/// A sweep on the left and a tone on the right, so that a shift or a lost channel shows.
const SOURCE: &str = "-f lavfi -i aevalsrc=0.5*sin(2*PI*(200+900*t)*t)|0.3*sin(2*PI*330*t):s=48000:d=1.3";
const PICTURE: &str = "-f lavfi -i testsrc=s=64x64:r=5:d=1";
const LIVE_WEBM: &str = "webm -c:a libopus -live 1 -cluster_time_limit 300 pipe";

/// Each is a file's extension and ffmpeg's options. With `pipe`, it cannot go back to fill in sizes.
const FILES: &[&str] = &[
    "wav -ar 16000 -ac 1",
    "wav -ar 8000 -c:a pcm_u8",
    "wav -ar 44100 -c:a pcm_s24le",
    "wav -ar 32000 -c:a pcm_s32le -ac 6",
    "wav -ar 22050 -c:a pcm_f32le",
    "wav -ar 8000 -c:a pcm_mulaw -ac 1",
    "wav -ar 16000 -c:a adpcm_ima_wav -ac 1",
    "wav -ar 16000 -rf64 always",
    "wav -ar 16000 pipe",
    "aiff -ar 22050",
    "mp3 -ar 44100",
    "mp3 -ar 16000 -ac 1 -q:a 4 -write_id3v1 1 -metadata title=Mill",
    "mp3 -ar 24000 -q:a 2 pipe",
    "mp3 PICTURE -ar 16000 -map 0 -map 1 -frames:v 1 -c:v png -t 2",
    "flac -ar 16000",
    "flac -ar 16000 -ac 6 -sample_fmt s32",
    "flac -ar 16000 pipe",
    "ogg -ar 44100 -c:a libvorbis -q:a 10",
    "ogg -ar 16000 -c:a libvorbis -ac 1 -page_duration 200000",
    "ogg -ar 16000 -c:a flac",
    "ogg -c:a libopus",
    "ogg -c:a libopus -ac 1 -b:a 8k -application voip -frame_duration 60",
    "ogg -c:a libopus -ac 6",
    "webm -c:a libopus",
    LIVE_WEBM,
    "mp4 -c:a libopus -strict -2",
    "m4a -ar 44100 -aac_pns 0",
    "m4a -ar 16000 -ac 1 -aac_pns 0 -movflags faststart",
    "m4a -ar 16000 -c:a alac",
    "mp4 -ar 16000 -aac_pns 0 -movflags empty_moov -frag_duration 300000 pipe",
    "mp4 PICTURE -ar 16000 -aac_pns 0 -c:v mpeg4",
    "adts -ar 16000 -aac_pns 0",
];

struct Ffmpeg(String, TempDir);

impl Ffmpeg {
    fn new() -> Option<Self> {
        Some(Self(millrace_needs::ffmpeg()?, TempDir::new().unwrap()))
    }

    fn run(&self, options: &str) -> Vec<u8> {
        let mut command = Command::new(&self.0);
        let ended = command.current_dir(&self.1).args(["-v", "error", "-y"]).args(options.split(' ')).output().unwrap();
        assert!(ended.status.success(), "{options}: {}", String::from_utf8_lossy(&ended.stderr));
        ended.stdout
    }

    fn write(&self, case: &str) -> Vec<u8> {
        let case = case.replace("PICTURE", PICTURE);
        let (extension, options) = case.split_once(' ').unwrap();
        if let Some(options) = options.strip_suffix(" pipe") {
            return self.run(&format!("{SOURCE} {options} -bitexact -f {extension} -"));
        }
        self.run(&format!("{SOURCE} {options} -bitexact sound.{extension}"));
        fs::read(self.1.path().join(format!("sound.{extension}"))).unwrap()
    }

    /// Each of [`FILES`], with its content.
    fn files(&self) -> impl Iterator<Item = (&'static str, &'static [u8])> {
        static WRITTEN: OnceLock<Vec<Vec<u8>>> = OnceLock::new();
        let written = WRITTEN.get_or_init(|| FILES.iter().map(|case| self.write(case)).collect());
        FILES.iter().copied().zip(written.iter().map(Vec::as_slice))
    }

    fn file(&self, case: &str) -> Vec<u8> {
        self.files().find(|file| file.0 == case).unwrap().1.into()
    }

    fn read(&self, file: &[u8], case: &str) -> Vec<f32> {
        fs::write(self.1.path().join("read"), file).unwrap();
        let channels = case.split_once("-ac ").map_or(2, |(_, rest)| rest[..1].parse().unwrap());
        let decoder = if case.contains("libopus") { "-c:a libopus " } else { "" };
        let bytes = self.run(&format!("{decoder}-i read -vn -ar {RATE} -f f32le -"));
        let samples = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes));
        samples.chunks(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32).collect()
    }
}

/// In uneven steps, and within the memory that was stated.
fn read(file: &[u8]) -> Result<Vec<f32>> {
    let recording = Recording::of(file.to_vec().into())?;
    let stated = recording.opening_bytes();
    let (reader, peak) = heap::measure_peak(|| recording.open(RATE, &|| true));
    assert!(peak <= stated, "opening it took {peak} bytes, and it stated {stated}");
    let mut reader = reader?;
    let (mut all, mut step, mut held) = (Vec::new(), Vec::with_capacity(7001), 0);
    loop {
        let (filled, grown) = heap::measure(|| reader.fill(&mut step, 7001, &|| true));
        filled?;
        held = held.max(grown);
        assert!(held <= reader.memory_bytes(), "it holds {held} bytes, and stated {}", reader.memory_bytes());
        let has_ended = step.len() < 7001;
        all.append(&mut step);
        if has_ended {
            return Ok(all);
        }
    }
}

#[track_caller]
fn assert_refused(file: &[u8], kind: ErrorKind, words: &str) {
    let error = read(file).map(|samples| samples.len()).expect_err(words);
    assert!(error.kind == kind && error.message.contains(words), "{error:?} should say {words:?}");
}

/// The power of the difference, as a part of the wanted one's. The edges are left out, where filters differ.
fn error(got: &[f32], want: &[f32]) -> f32 {
    let pairs = || got.iter().zip(want).take(got.len().min(want.len()) - 200).skip(200);
    pairs().map(|(got, want)| (got - want).powi(2)).sum::<f32>() / pairs().map(|(_, want)| want * want).sum::<f32>()
}

fn wav(rate: u32, channels: u16, stated: Option<u32>, samples: &[f32]) -> Vec<u8> {
    let len = stated.unwrap_or(4 * samples.len() as u32);
    let (frame, count) = (4 * u32::from(channels), u32::from(channels));
    let format = [16, 3 | count << 16, rate, rate.wrapping_mul(frame), frame | 32 << 16].map(u32::to_le_bytes);
    let riff = len.saturating_add(36).to_le_bytes();
    let head = [b"RIFF", &riff[..], b"WAVEfmt ", format.as_flattened(), b"data", &len.to_le_bytes()].concat();
    head.into_iter().chain(samples.iter().flat_map(|sample| sample.to_le_bytes())).collect()
}

fn tone(rate: u32, hertz: f64, len: usize) -> Vec<f32> {
    (0..len).map(|at| (TAU * hertz * at as f64 / f64::from(rate)).sin() as f32).collect()
}

#[test]
fn files_read_as_ffmpeg_reads_them() {
    let Some(ffmpeg) = Ffmpeg::new() else { return };
    let fault = |(case, file)| {
        let (got, want) = match read(file) {
            Ok(got) => (got, ffmpeg.read(file, case)),
            Err(error) => return Some(format!("{case}: {error}")),
        };
        // Padding at the end may be kept or dropped.
        let is_as_long = got.len().abs_diff(want.len()) <= 1 || (20_800..want.len() + 320).contains(&got.len());
        let error = error(&got, &want);
        (!(is_as_long && error < 2e-4))
            .then(|| format!("{case}: {} for {} samples, off by {error}", got.len(), want.len()))
    };
    assert_eq!(ffmpeg.files().filter_map(fault).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn samples_at_the_rate_are_not_changed() {
    let samples = tone(RATE, 440.0, 20_000);
    for stated in [None, Some(0), Some(80_044), Some(0x7fff_f000), Some(u32::MAX)] {
        assert_eq!(read(&wav(RATE, 1, stated, &samples)).unwrap(), samples, "{stated:?}");
    }
    let wide = Vec::from_iter(samples[..500].iter().flat_map(|&sample| [sample, 0.0].repeat(13)));
    assert!(
        error(&read(&wav(RATE, 26, None, &wide)).unwrap(), &Vec::from_iter(samples.iter().map(|it| it / 2.0))) < 1e-9
    );
}

#[test]
fn a_long_tag_before_the_samples_does_not_hide_that_some_are_missing() {
    let samples = tone(RATE, 440.0, 20_000);
    let tagged = |stated| {
        let file = wav(RATE, 1, stated, &samples);
        [&file[..36], b"JUNK", &50_000u32.to_le_bytes(), &[0; 50_000], &file[36..]].concat()
    };
    let len = tagged(None).len();
    for stated in [None, Some(len as u32), Some(len as u32 - 8)] {
        assert_eq!(read(&tagged(stated)).unwrap(), samples, "{stated:?}");
    }
    assert_refused(&tagged(None)[..len - 40_000], ErrorKind::InvalidRequest, "cut short");
}

#[test]
fn resampling_keeps_time_and_length_and_drops_what_is_too_high() {
    for rate in [1000, 7350, 8000, 11_025, 22_051, 32_000, 44_100, 48_000, 384_000] {
        let len = rate as usize / 2 + 1;
        let got = read(&wav(rate, 1, None, &tone(rate, 300.0, len))).unwrap();
        assert_eq!(got.len(), (len * RATE as usize).div_ceil(rate as usize), "{rate}");
        assert!(error(&got, &tone(RATE, 300.0, got.len())) < 1e-4, "{rate}");
    }
    let aliased = read(&wav(48_000, 1, None, &tone(48_000, 8200.0, 24_000))).unwrap();
    assert!(aliased[1000..7000].iter().all(|sample| sample.abs() < 1e-3));
    assert_eq!(read(&wav(44_100, 1, None, &[0.5])).unwrap().len(), 1);
}

#[test]
fn joined_files_are_read_to_the_end() {
    let Some(ffmpeg) = Ffmpeg::new() else { return };
    for cases in [
        ["ogg -ar 16000 -c:a libvorbis", "ogg -ar 22050 -ac 1 -c:a libvorbis", "ogg -c:a libopus"],
        ["mp3 -ar 16000 -write_id3v1 1 -metadata title=Mill", "mp3 -ar 16000 -id3v2_version 0", "mp3 -ar 32000 -ac 1"],
    ] {
        let files = cases.map(|case| ffmpeg.write(case));
        let (got, want) = (read(&files.concat()).unwrap(), files.map(|file| read(&file).unwrap()).concat());
        assert!(got.len() == want.len() && got.len() >= 3 * 20_800 && error(&got, &want) < 1e-6, "{cases:?}");
    }
}

#[test]
fn what_recorders_and_taggers_add_changes_nothing() {
    let Some(ffmpeg) = Ffmpeg::new() else { return };
    let same = |case: &str, change: &dyn Fn(&mut Vec<u8>)| {
        let mut file = ffmpeg.file(case);
        let want = read(&file).unwrap();
        change(&mut file);
        assert!(read(&file).unwrap() == want, "{case}");
    };
    let find = |file: &[u8], mark: &[u8]| file.windows(mark.len()).rposition(|bytes| bytes == mark).unwrap();
    let m4a = "m4a -ar 16000 -ac 1 -aac_pns 0 -movflags faststart";
    for case in [m4a, "flac -ar 16000", "mp3 -ar 24000 -q:a 2 pipe", "ogg -ar 16000 -c:a flac", "webm -c:a libopus"] {
        same(case, &|file| file.extend(format!("{:128}", "TAGThe mill").bytes()));
    }
    same("mp3 -ar 44100", &|file| file.extend(b"a tag that has its mark at its end: APETAGEX"));
    // ffmpeg cannot read this one itself.
    same("aiff -ar 22050", &|file| *file = ffmpeg.write("aiff -ar 22050 pipe"));
    // A browser does not know a cluster's size when it starts one.
    same(LIVE_WEBM, &|file| {
        let starts = Vec::from_iter((4..file.len()).filter(|&at| file[..at].ends_with(b"\x1f\x43\xb6\x75")));
        assert!(starts.len() > 2 && starts.iter().all(|&at| file[at] >> 6 == 1));
        starts.into_iter().for_each(|at| file[at..at + 2].copy_from_slice(&[0x7f, 0xff]));
    });
    // ffmpeg has no encoder for HE-AAC, so these only name it, in each of the two ways.
    for setup in [[0x14, 0x08, 0x56, 0xe5, 0xa8], [0x2c, 0x0a, 0x88, 0, 0]] {
        same(m4a, &|file| {
            let at = find(file, &[0x14, 0x08, 0x56, 0xe5, 0]);
            file[at..at + 5].copy_from_slice(&setup);
        });
    }
}

#[test]
fn many_small_tags_stay_within_the_stated_memory() {
    let Some(ffmpeg) = Ffmpeg::new() else { return };
    let tags = String::from_iter((0..4000).map(|number| format!(" -metadata {number:x}=a")));
    for case in ["ogg -ar 16000 -c:a libvorbis", "webm -c:a libopus", "mp4 -movflags use_metadata_tags", "flac -ac 1"] {
        assert!(read(&ffmpeg.write(&format!("{case}{tags}"))).unwrap().len() >= 20_800, "{case}");
    }
}

#[test]
fn one_vast_packet_stays_within_the_stated_memory() {
    let Some(ffmpeg) = Ffmpeg::new() else { return };
    for rate in [RATE, 2000] {
        let file = ffmpeg.write(&format!("mka -af aresample={rate},asetnsamples=500000 -ac 1 -c:a pcm_s16le"));
        assert_eq!(read(&file).unwrap().len(), 500_000 * (RATE / rate) as usize, "{rate}");
    }
}

#[test]
fn damage_is_refused_and_never_panics() {
    let Some(ffmpeg) = Ffmpeg::new() else { return };
    let rounds = std::env::var("TEST_SOUND_ROUNDS").map_or(2, |rounds| rounds.parse().unwrap());
    for (seed, (case, file)) in ffmpeg.files().enumerate() {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let cut = read(&file[..file.len() * 2 / 3 + 1]).map(|samples| samples.len());
        // A stream that states no length is read up to where it was stopped.
        if case.ends_with("pipe") && !case.starts_with("flac") && !case.starts_with("mp4") || case.starts_with("adts") {
            assert!(cut.as_ref().is_ok_and(|len| (10_000..16_000).contains(len)), "{case}: {cut:?}");
        } else {
            assert!(cut.as_ref().is_err_and(|error| error.message.contains("damaged")), "{case}: {cut:?}");
        }
        if ["flac", "ogg", "mp3", "adts"].iter().any(|framed| case.starts_with(framed)) {
            let mut holed = file.to_vec();
            holed[file.len() * 3 / 5..][..(file.len() / 8).min(1000)].fill(0);
            assert_refused(&holed, ErrorKind::InvalidRequest, "damaged");
        }
        for _ in 0..rounds {
            let mut changed = file.to_vec();
            for _ in 0..random.usize(1..4) {
                // Most of the structure is at the two ends.
                let near = random.usize(..file.len().min(800));
                let at = [near / 8, near, file.len() - 1 - near, random.usize(..file.len())][random.usize(..4)];
                changed[at] = [0, 0xff, random.u8(..)][random.usize(..3)];
            }
            if let Err(error) = read(&changed) {
                assert!(matches!(error.kind, ErrorKind::InvalidRequest | ErrorKind::TooLarge), "{case}: {error:?}");
            }
        }
    }
}

#[test]
fn what_is_not_read_is_named() {
    let refused = |file: &[u8], words: &str| assert_refused(file, ErrorKind::InvalidRequest, words);
    refused(b"", "empty");
    refused(b"\x89PNG\r\n\x1a\n and so on", "not a sound of a known format");
    refused(&wav(RATE, 32, None, &[0.0; 32]), "more than 26 channels");
    refused(&wav(RATE, 1, None, &[]), "no samples");
    refused(&wav(RATE, 1, None, &[0.0, f32::NAN]), "NaN");
    refused(&wav(RATE, 1, None, &[f32::INFINITY]), "infinite");
    for rate in [0, 1, 767_999, 4_000_000_000] {
        refused(&wav(rate, 1, None, &[0.0]), &format!("a rate of {rate} Hz"));
    }
    let Some(ffmpeg) = Ffmpeg::new() else { return };
    refused(&ffmpeg.write("mp4 -c:a ac3"), "AC-3 is not supported; convert it with ffmpeg");
    refused(&ffmpeg.write("m4a -ac 6"), "more than two channels");
    refused(&ffmpeg.write("ogg -ar 16000 -c:a libspeex"), "codec is not supported");
    refused(&ffmpeg.write("mka -c:a pcm_u8"), "codec is not supported");
    refused(&ffmpeg.write("mp4 PICTURE -map 1 -c:v mpeg4"), "no sound");

    for case in ["webm -c:a libopus", LIVE_WEBM] {
        refused(&ffmpeg.file(case).repeat(2), "several files");
    }

    let mut file = ffmpeg.write("webm -c:a libvorbis");
    let codebook = file.windows(3).position(|bytes| bytes == b"BCV").unwrap();
    file[codebook + 3..][..5].copy_from_slice(&[32, 0, 0, 0, 2]);
    refused(&file, "codebooks");
}

#[test]
fn a_recording_that_is_too_long_is_not_decoded() {
    let too_long = |file: Vec<u8>| {
        let opened = Recording::of(file.into()).and_then(|recording| recording.open(RATE, &|| true));
        assert!(opened.is_err_and(|error| error.kind == ErrorKind::TooLarge && error.message.contains("4 hours")));
    };
    too_long(wav(RATE, 1, Some(1 << 30), &[0.0; 100]));
    too_long(wav(1, 1, None, &[0.0; 15_000]));
    let Some(ffmpeg) = Ffmpeg::new() else { return };
    // Through a pipe, the header has no length.
    too_long(ffmpeg.run("-f lavfi -i anullsrc=r=1000:cl=mono:n=32768 -t 14500 -frame_size 32768 -f flac -"));
}

#[test]
fn samples_beyond_4_gib_are_refused_and_not_dropped() {
    // Only the first page of this is ever touched.
    let mut file = vec![0; (1 << 32) + 1000];
    file[..44].copy_from_slice(&wav(96_000, 2, Some(0), &[]));
    assert!(Recording::of(file.into()).is_err_and(|error| error.message.contains("4 GiB")));
}

#[test]
fn reading_stops_when_it_is_not_wanted() {
    let recording = || Recording::of(wav(RATE, 1, None, &[0.0; 100]).into()).unwrap();
    assert!(recording().open(RATE, &|| false).is_err_and(|error| error.kind == ErrorKind::Cancelled));
    let filled = recording().open(RATE, &|| true).unwrap().fill(&mut Vec::new(), 100, &|| false);
    assert!(filled.is_err_and(|error| error.kind == ErrorKind::Cancelled));
}
