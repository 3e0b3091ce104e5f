//! The packets of a part's track of sound.

use std::io::{self, Cursor, Read};

use millrace_ir::Result;
use symphonia::core::codecs::audio::AudioCodecParameters;
use symphonia::core::errors::Error as LibraryError;
use symphonia::core::formats::{FormatOptions, FormatReader, Track, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream, ReadBytes, ReadOnlySource};
use symphonia::core::packet::Packet;
use symphonia::default::formats::{
    AdtsReader, AiffReader, FlacReader, IsoMp4Reader, MkvReader, MpaReader, OggReader, WavReader,
};

use crate::fault::{check_length, check_wanted, cut_short, damaged, of_library, refused, unsupported};
use crate::layout::{Format, Part, mp4};

pub struct Packets {
    reader: Box<dyn FormatReader>,
    format: Format,
    track: Track,
    pub parameters: AudioCodecParameters,
    /// An index could name the same bytes without end.
    bytes_left: usize,
}

impl Packets {
    pub fn of(part: &Part) -> Result<Self> {
        let reader = open(part).map_err(|error| match of_library(error) {
            // Its pages are whole, so the reader ran out of them in search of a stream that it knows.
            error if error == cut_short() && part.format == Format::Ogg => unsupported("the sound's codec"),
            error => error,
        })?;
        let track = reader.default_track(TrackType::Audio);
        let parameters = track.and_then(|track| track.codec_params.as_ref()?.audio()).cloned();
        let Some((track, parameters)) = track.cloned().zip(parameters) else {
            let has_unknown_track = reader.tracks().iter().any(|track| track.codec_params.is_none());
            let is_unknown = has_unknown_track || reader.tracks().is_empty() || part.format == Format::Ogg;
            return Err(if is_unknown { unsupported("the sound's codec") } else { refused("the file has no sound") });
        };
        Ok(Self { reader, format: part.format, track, parameters, bytes_left: part.body.len() })
    }

    pub fn edit(&self, part: &Part) -> Result<Option<mp4::Edit>> {
        if self.format == Format::Mp4 { mp4::edit(&part.body, self.track.id) } else { Ok(None) }
    }

    pub fn next(&mut self) -> Result<Option<Packet>> {
        loop {
            let packet = match self.reader.next_packet() {
                Ok(Some(packet)) => packet,
                Ok(None) => return Ok(None),
                // These need not mark their end, and their framing has been checked.
                Err(LibraryError::IoError(error))
                    if error.kind() == io::ErrorKind::UnexpectedEof
                        && matches!(self.format, Format::Matroska | Format::Ogg) =>
                {
                    return Ok(None);
                }
                Err(error) => return Err(of_library(error)),
            };
            let left = self.bytes_left.checked_sub(packet.data.len().max(1));
            self.bytes_left = left.ok_or_else(|| damaged("its index lists more than the file holds"))?;
            if packet.track_id == self.track.id {
                return Ok(Some(packet));
            }
        }
    }

    /// Goes through them all, adds their length to `seconds`, and gives the size of the largest.
    pub fn survey(&mut self, seconds: &mut f64, is_wanted: &dyn Fn() -> bool) -> Result<usize> {
        let tick = match (self.track.time_base, self.parameters.sample_rate) {
            (Some(base), _) => f64::from(base.numer.get()) / f64::from(base.denom.get()),
            (None, rate) => 1.0 / f64::from(rate.unwrap_or(u32::MAX).max(1)),
        };
        let stated = self.track.num_frames.filter(|_| self.format != Format::Mp4).unwrap_or(0);
        check_length(*seconds + stated as f64 * tick)?;
        let (mut ticks, mut first, mut largest) = (0_u64, None, 0);
        while let Some(packet) = self.next()? {
            check_wanted(is_wanted)?;
            // Matroska's packets need not say how long they are.
            ticks = match self.format {
                Format::Matroska => packet.pts.abs_delta(*first.get_or_insert(packet.pts)).get(),
                _ => ticks.saturating_add(packet.dur.get()),
            };
            check_length(*seconds + ticks as f64 * tick)?;
            largest = largest.max(packet.data.len());
        }
        *seconds += ticks as f64 * tick;
        if self.format == Format::Flac && (ticks < stated || self.bytes_left > 0) {
            return Err(damaged("a frame is corrupt, or the file is cut short"));
        }
        Ok(largest)
    }
}

fn open(part: &Part) -> Result<Box<dyn FormatReader>, LibraryError> {
    let body = Cursor::new(part.body.clone());
    // Where it can seek, symphonia guesses an MP3 file's length from its first frames, and cuts the rest off.
    let source: Box<dyn MediaSource> = match part.format {
        Format::Matroska | Format::Mp4 => Box::new(body),
        _ => Box::new(ReadOnlySource::new(Cursor::new(part.head.clone()).chain(body))),
    };
    let (mut stream, options) = (MediaSourceStream::new(source, Default::default()), FormatOptions::default());
    Ok(match part.format {
        Format::Adts => Box::new(AdtsReader::try_new(stream, options)?),
        Format::Aiff => Box::new(AiffReader::try_new(stream, options)?),
        Format::Flac => Box::new(FlacReader::try_new(stream, options)?),
        Format::Matroska => Box::new(MkvReader::try_new(stream, options)?),
        Format::Mp3 => Box::new(MpaReader::try_new(stream, options)?),
        Format::Mp4 => {
            // It expects to start at the first box's name.
            stream.ignore_bytes(4)?;
            Box::new(IsoMp4Reader::try_new(stream, options)?)
        }
        Format::Ogg => Box::new(OggReader::try_new(stream, options)?),
        Format::Wav => Box::new(WavReader::try_new(stream, options)?),
    })
}
