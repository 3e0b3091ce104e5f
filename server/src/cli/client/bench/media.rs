//! A picture and a sound for a benchmark, in the formats that need no encoder.

use std::f32::consts::TAU;

use bytes::{BufMut, Bytes};
use millrace_checkpoints::Medium;

const WIDTH: u32 = 640;
const HEIGHT: u32 = 480;
const RATE: u32 = 16_000;
const SECONDS: u32 = 10;

/// The file, and what it is in words.
pub fn made_up(medium: Medium) -> (Bytes, String) {
    match medium {
        Medium::Sound => (wav().into(), format!("{SECONDS} s of a made-up tone, which is quicker than speech")),
        _ => (bmp().into(), format!("a made-up BMP of {WIDTH} by {HEIGHT} pixels")),
    }
}

fn bmp() -> Vec<u8> {
    let (mut file, headers, pixels) = (b"BM".to_vec(), 54, 3 * WIDTH * HEIGHT);
    // The last two are one plane of 24 bits, and no compression.
    for field in [headers + pixels, 0, headers, 40, WIDTH, HEIGHT, 1 | 24 << 16, 0] {
        file.put_u32_le(field);
    }
    file.resize((headers + pixels) as usize, 0);
    fastrand::Rng::with_seed(0).fill(&mut file[headers as usize..]);
    file
}

fn wav() -> Vec<u8> {
    let (mut file, bytes) = (b"RIFF".to_vec(), 2 * RATE * SECONDS);
    file.put_u32_le(36 + bytes);
    file.put_slice(b"WAVEfmt ");
    // PCM in one channel, with 2 bytes and 16 bits to a sample.
    for field in [16, 1 | 1 << 16, RATE, 2 * RATE, 2 | 16 << 16] {
        file.put_u32_le(field);
    }
    file.put_slice(b"data");
    file.put_u32_le(bytes);
    for index in 0..RATE * SECONDS {
        file.put_i16_le((8000.0 * (TAU * 220.0 * (index % RATE) as f32 / RATE as f32).sin()) as i16);
    }
    file
}
