//! Opus, which phones and browsers record. Symphonia reads its containers, but has no decoder for it.

use millrace_ir::Result;
use ropus::OpusMSDecoder;
use symphonia::core::packet::Packet;

use crate::fault::damaged;

pub const RATE: u32 = 48_000;
/// A packet holds at most 120 ms.
const PACKET_SAMPLES: usize = 5760;

pub struct Opus {
    decoder: OpusMSDecoder,
    channels: usize,
    pub delay: usize,
    samples: Vec<i16>,
}

impl Opus {
    /// `head` is the identification header of RFC 7845.
    pub fn new(head: &[u8]) -> Result<Self> {
        let malformed = || damaged("its Opus header is malformed");
        let Some(&[version, channels, d0, d1, _, _, _, _, g0, g1, family, ref table @ ..]) = head.get(8..) else {
            return Err(malformed());
        };
        // MP4's form of it has the version 0, and is big-endian.
        let number = if version == 0 { u16::from_be_bytes } else { u16::from_le_bytes };
        let (streams, pairs, mapping) = match (family, table) {
            (0, _) if matches!(channels, 1 | 2) => (1, channels - 1, &[0, 1][..]),
            (1 | 255, &[streams, pairs, ref mapping @ ..])
                if mapping.len() >= channels.into() && streams <= channels =>
            {
                (streams, pairs, mapping)
            }
            _ => return Err(malformed()),
        };
        let decoder = OpusMSDecoder::new(RATE as i32, channels.into(), streams.into(), pairs.into(), mapping);
        let (mut decoder, channels) = (decoder.map_err(|_| malformed())?, usize::from(channels));
        decoder.set_gain(number([g0, g1]).cast_signed().into());
        Ok(Self { decoder, channels, delay: number([d0, d1]).into(), samples: vec![0; channels * PACKET_SAMPLES] })
    }

    /// Gives the number of channels.
    pub fn decode(&mut self, packet: &Packet, interleaved: &mut Vec<f32>) -> Result<usize> {
        interleaved.clear();
        // The decoder would take an empty packet for a lost one, and invent 120 ms.
        if !packet.data.is_empty() {
            let (data, len) = (Some(&*packet.data), packet.data.len() as i32);
            let count = self.decoder.decode(data, len, &mut self.samples, PACKET_SAMPLES as i32, false);
            let count = count.map_err(|_| damaged("an Opus packet is malformed"))? as usize;
            let kept = &self.samples[..count.saturating_sub(packet.trim_end.get() as usize) * self.channels];
            interleaved.extend(kept.iter().map(|&sample| f32::from(sample) / 32_768.0));
        }
        Ok(self.channels)
    }
}
