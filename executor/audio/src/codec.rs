//! Packets to mono samples.

use millrace_ir::Result;
use symphonia::core::codecs::audio::well_known::{
    CODEC_ID_AAC, CODEC_ID_AC3, CODEC_ID_DCA, CODEC_ID_EAC3, CODEC_ID_MP2, CODEC_ID_OPUS, CODEC_ID_VORBIS,
};
use symphonia::core::codecs::audio::{AudioCodecId, AudioCodecParameters, AudioDecoder, AudioDecoderOptions};
use symphonia::core::packet::Packet;

use crate::fault::{damaged, of_library, unsupported};
use crate::opus::{self, Opus};

/// Codecs that have no decoder, and the names by which they are refused.
const OTHERS: [(AudioCodecId, &str); 4] =
    [(CODEC_ID_AC3, "AC-3"), (CODEC_ID_EAC3, "E-AC-3"), (CODEC_ID_DCA, "DTS"), (CODEC_ID_MP2, "MP2")];
/// A decoder's tables, and what it holds for each sample of a packet, with the copies that are made here.
const TABLE_BYTES: usize = 1 << 20;
const SAMPLE_BYTES: usize = 16;
/// The longest packet of any compressing codec that does not state it.
const PACKET_SAMPLES: usize = 1 << 16;
/// Several times what libvorbis writes at its best quality.
const MAX_CODEBOOK_VALUES: usize = 4 << 20;

/// What decoding a track takes.
pub struct Needs {
    pub rate: u32,
    /// The most that one packet holds of each channel.
    pub packet_samples: usize,
    /// About the most heap.
    pub bytes: usize,
}

pub struct Codec {
    decoder: Decoder,
    pub rate: u32,
    /// How many samples at the start are not sound, where the packets do not say so.
    pub delay: usize,
    interleaved: Vec<f32>,
}

enum Decoder {
    Opus(Box<Opus>),
    Other(Box<dyn AudioDecoder>),
}

impl Codec {
    pub fn needs(parameters: &AudioCodecParameters, largest_packet: usize) -> Result<Needs> {
        let setup = parameters.extra_data.as_deref().unwrap_or_default();
        let channels = parameters.channels.as_ref().map_or(8, |channels| channels.count());
        let stated = parameters.max_frames_per_packet.map_or(PACKET_SAMPLES, |most| most as usize);
        // Only its size bounds a packet of uncompressed samples, each of which has at least a byte.
        let packet_samples = stated.max(largest_packet / channels.max(1));
        let mut bytes = TABLE_BYTES + SAMPLE_BYTES * (channels + 1) * packet_samples;
        match parameters.codec {
            CODEC_ID_OPUS => return Ok(Needs { rate: opus::RATE, packet_samples, bytes }),
            CODEC_ID_AAC if channels > 2 => return Err(unsupported("AAC with more than two channels")),
            CODEC_ID_VORBIS => bytes += SAMPLE_BYTES * codebook_values(setup)?,
            codec if symphonia::default::get_codecs().get_audio_decoder(codec).is_none() => {
                let name = OTHERS.iter().find(|other| other.0 == codec).map_or("the sound's codec", |other| other.1);
                return Err(unsupported(name));
            }
            _ => {}
        }
        let rate = parameters.sample_rate.ok_or_else(|| damaged("it states no rate"))?;
        Ok(Needs { rate, packet_samples, bytes })
    }

    pub fn new(parameters: &AudioCodecParameters) -> Result<Self> {
        if parameters.codec == CODEC_ID_OPUS {
            let opus = Box::new(Opus::new(parameters.extra_data.as_deref().unwrap_or_default())?);
            return Ok(Self {
                rate: opus::RATE,
                delay: opus.delay,
                decoder: Decoder::Opus(opus),
                interleaved: Vec::new(),
            });
        }
        let mut parameters = parameters.clone();
        if parameters.codec == CODEC_ID_AAC {
            parameters.extra_data = parameters.extra_data.map(aac_core);
        }
        let decoder = symphonia::default::get_codecs().make_audio_decoder(&parameters, &AudioDecoderOptions::default());
        let decoder = decoder.map_err(of_library)?;
        // The codec's own header may correct the container's.
        let rate = decoder.codec_params().sample_rate.filter(|&rate| rate > 0);
        let rate = rate.ok_or_else(|| damaged("it states no rate"))?;
        Ok(Self { rate, delay: 0, decoder: Decoder::Other(decoder), interleaved: Vec::new() })
    }

    pub fn decode(&mut self, packet: &Packet, mono: &mut Vec<f32>) -> Result<()> {
        let channels = match &mut self.decoder {
            Decoder::Opus(opus) => opus.decode(packet, &mut self.interleaved)?,
            Decoder::Other(decoder) => {
                let decoded = decoder.decode(packet).map_err(of_library)?;
                if decoded.spec().rate() != self.rate {
                    return Err(damaged("a frame has another rate than the file states"));
                }
                decoded.copy_to_vec_interleaved(&mut self.interleaved);
                decoded.spec().channels().count()
            }
        };
        mono.clear();
        mono.extend(self.interleaved.chunks_exact(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32));
        Ok(())
    }
}

/// HE-AAC is plain AAC at half the rate, with hints for the higher frequencies. Symphonia passes over those, but refuses
/// a configuration that names them, in an extension or as the object type 5 or 29.
fn aac_core(setup: Box<[u8]>) -> Box<[u8]> {
    match *setup {
        [a, b, 0x56, 0xe5, ..] => [a, b].into(),
        // After the rate and the channels come the doubled rate, the core's type and three flags.
        [a, b, c, d, ..] if matches!(a >> 3, 5 | 29) => {
            [(c >> 2) << 3 | a & 7, b & 0xf8 | (c & 3) << 1 | d >> 7].into()
        }
        _ => setup,
    }
}

/// A few bytes of Vorbis setup can ask for gigabytes of codebooks. Each starts with a mark, at any bit, and its size.
fn codebook_values(setup: &[u8]) -> Result<usize> {
    let words = setup.windows(9).map(|bytes| bytes.iter().rfold(0, |word, &byte| word << 8 | u128::from(byte)));
    let books = words.flat_map(|word| (0..8).map(move |bit| (word >> bit) as usize));
    let sizes = books.filter(|book| book & 0xff_ffff == 0x56_4342).map(|book| (book >> 24 & 0xffff) * (book >> 40));
    match sizes.fold(0, usize::saturating_add) {
        values @ ..=MAX_CODEBOOK_VALUES => Ok(values),
        _ => Err(damaged("its codebooks are vast")),
    }
}
