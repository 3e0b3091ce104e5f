//! Pictures' files against Pillow, within the memory that their headers promise, and with damage.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use bytes::Bytes;
use fastrand::Rng;
use millrace_ir::heap::measure_peak;
use millrace_ir::{ErrorKind, Result, Tensor};
use millrace_media::{Files, Picture, PixelFormat, Preprocessor};
use serde_json::{Value, json};

/// Small files, each beside its pixels, and large files.
fn samples() -> Option<&'static [Files; 2]> {
    static SAMPLES: LazyLock<Option<[Files; 2]>> = LazyLock::new(|| {
        let folder = millrace_needs::pictures()?;
        Some(["", "large"].map(|part| {
            let entries = folder.path().join(part).read_dir().unwrap().map(Result::unwrap);
            let read = |it: std::fs::DirEntry| {
                Some((it.file_name().into_string().ok()?, std::fs::read(it.path()).ok()?.into()))
            };
            BTreeMap::from_iter(entries.filter_map(read))
        }))
    });
    SAMPLES.as_ref()
}

fn pictures(files: &Files) -> impl Iterator<Item = (&String, &Bytes)> {
    files.iter().filter(|(name, _)| !name.ends_with(".rgb"))
}

fn preprocessor(mut options: Value) -> Preprocessor {
    for (name, value) in [
        ("image_processor_type", json!("ViTImageProcessor")),
        ("do_rescale", json!(false)),
        ("do_normalize", json!(false)),
    ] {
        options[name] = value;
    }
    Preprocessor::read(&[("preprocessor_config.json".into(), options.to_string().into())].into()).unwrap().unwrap()
}

#[track_caller]
fn bounded<T>(name: &str, bytes: usize, work: impl FnOnce() -> T) -> T {
    let (outcome, peak) = measure_peak(work);
    assert!(peak <= bytes, "{name} took {peak} bytes, and promised {bytes}");
    outcome
}

fn open(name: &str, file: Bytes) -> Result<Picture> {
    bounded(name, Picture::opening_bytes(&file), || Picture::open(file))
}

fn decode(name: &str, picture: &Picture) -> Result<Vec<u8>> {
    bounded(name, picture.working_bytes(), || picture.samples(PixelFormat::Rgb))
}

fn pixels(name: &str, file: Bytes, preprocessor: &Preprocessor) -> Result<Tensor> {
    let picture = open(name, file)?;
    preprocessor.size(&picture)?;
    bounded(name, preprocessor.working_bytes(&picture), || preprocessor.pixels(&picture))
}

#[test]
fn every_kind_of_file_gives_the_pixels_of_pillow() {
    let Some([files, _]) = samples() else { return };
    let unchanged = preprocessor(json!({"do_resize": false}));
    let fault = |(name, file): (&String, &Bytes)| {
        let got = match pixels(name, file.clone(), &unchanged) {
            Ok(got) => got,
            Err(error) => return Some(format!("{name}: {error}")),
        };
        let (got, want) = (got.data::<f32>(), &files[&format!("{name}.rgb")]);
        assert_eq!(got.len(), want.len(), "{name}");
        let error = |(at, &want): (usize, &u8)| (got[at % 3 * got.len() / 3 + at / 3] as u8).abs_diff(want);
        let worst = want.iter().enumerate().map(error).max()?;
        (worst > 0).then(|| format!("{name} is off by {worst}"))
    };
    assert!(pictures(files).count() > 100);
    let faults = Vec::from_iter(pictures(files).filter_map(fault));
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn large_files_take_no_more_memory_than_their_headers_promise() {
    let Some([_, files]) = samples() else { return };
    let nearest = preprocessor(json!({"size": 8, "resample": 0}));
    for (name, file) in files {
        match pixels(name, file.clone(), &nearest) {
            Ok(_) => assert!(!name.ends_with(".bomb"), "{name}"),
            Err(error) => assert!(name.ends_with(".bomb") && error.message.contains("holds more"), "{name}: {error}"),
        }
    }
}

fn grey(width: usize, height: usize) -> Bytes {
    [format!("P5 {width} {height} 255 ").into_bytes(), vec![9; width * height]].concat().into()
}

#[test]
fn a_thin_picture_costs_only_what_is_kept_of_it() {
    let shortest = json!({"shortest_edge": 64});
    let cropping = preprocessor(json!({"size": shortest, "do_center_crop": true, "crop_size": 64, "resample": 3}));
    for file in [grey(1, 60_000), grey(60_000, 1)] {
        for preprocessor in [&cropping, &preprocessor(json!({"size": 64}))] {
            assert!(preprocessor.working_bytes(&Picture::open(file.clone()).unwrap()) < 4 << 20);
            assert_eq!(pixels("a line", file.clone(), preprocessor).unwrap().data::<f32>(), [9.0; 3 * 64 * 64]);
        }
        let error = pixels("a line", file, &preprocessor(json!({"size": shortest}))).unwrap_err();
        assert!(error.kind == ErrorKind::TooLarge && error.message.contains("3840000"), "{error}");
    }
}

#[test]
fn another_kind_of_file_is_named() {
    for (file, words) in [
        (&b""[..], "is empty"),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "is a HEIC picture"),
        (b"\0\0\0\x1cftypavif\0\0\0\0", "is an AVIF picture"),
        (b"%PDF-1.7", "is a PDF document"),
        (b"<svg xmlns", "is an SVG drawing"),
        (b"<?xml version", "is SVG, XML or HTML text"),
        (b"RIFF\0\0\0\0WAVEfmt ", "is a WAV sound"),
        (b"/9j/4AAQ", "is the base64 text of a JPEG"),
        (b"a cat", "is of an unknown format"),
    ] {
        let error = Picture::open(file.into()).err().unwrap();
        assert!(error.kind == ErrorKind::InvalidRequest && error.message.contains(words), "{error}");
    }
}

#[test]
fn a_jpeg_of_a_rare_kind_is_not_called_damaged() {
    let Some([files, _]) = samples() else { return };
    let at = files["RGB.jpeg"].windows(2).position(|marker| marker == b"\xff\xc0").unwrap();
    for (marker, bits, words) in [(0xc1, 12, "12-bit"), (0xc9, 8, "Arithmetic")] {
        let mut file = files["RGB.jpeg"].to_vec();
        (file[at + 1], file[at + 4]) = (marker, bits);
        let message = open(words, file.into()).and_then(|picture| decode(words, &picture)).unwrap_err().message;
        assert!(message.contains("of a kind that is not supported") && message.contains(words), "{message}");
    }
}

#[test]
fn too_many_pixels_are_refused_from_the_header() {
    let Some([files, _]) = samples() else { return };
    let after =
        |name: &str, mark: &[u8]| files[name].windows(mark.len()).position(|it| it == mark).unwrap() + mark.len();
    // Each edge becomes 12,336, whose two bytes are equal.
    for (name, places) in [
        ("RGB.jpeg", [3, 5].map(|at| after("RGB.jpeg", b"\xff\xc0") + at)),
        ("RGB.png", [18, 22]),
        ("RGB.webp", [26, 28]),
        ("P.gif", [6, 8]),
        ("RGB.bmp", [18, 22]),
        ("L-16.tiff", [0, 1].map(|tag| after("L-16.tiff", &[tag, 1, 3, 0, 1, 0, 0, 0]))),
    ] {
        let mut file = files[name].to_vec();
        places.into_iter().for_each(|at| file[at..at + 2].fill(48));
        let error = open(name, file.into()).err().unwrap();
        assert!(error.kind == ErrorKind::TooLarge && error.message.contains("12336 x 12336"), "{name}: {error}");
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused_unless_all_its_pixels_came() {
    let Some([files, _]) = samples() else { return };
    for (name, file) in pictures(files) {
        let whole = open(name, file.clone()).and_then(|picture| decode(name, &picture)).unwrap();
        for len in (1..8).map(|eighths| file.len() * eighths / 8) {
            match open(name, file.slice(..len)).and_then(|picture| decode(name, &picture)) {
                Ok(part) => assert!(part == whole, "{name} was taken at {len} bytes"),
                Err(error) => assert!(error.message.contains("damaged or cut short"), "{name} at {len}: {error}"),
            }
        }
    }
}

/// `PICTURE_ROUNDS=100` tries a hundred times as many.
#[test]
fn a_damaged_file_is_decoded_or_refused_within_its_memory() {
    let Some([files, _]) = samples() else { return };
    let rounds: u64 = std::env::var("PICTURE_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    let (files, mut outcomes) = (Vec::from_iter(pictures(files)), [0; 2]);
    for seed in 0..3000 * rounds {
        let mut rng = Rng::with_seed(seed);
        let (name, file) = files[rng.usize(..files.len())];
        let (name, mut file) = (format!("{name} with seed {seed}"), file.to_vec());
        for _ in 0..rng.usize(1..4) {
            // Headers lie at either end.
            let near = rng.usize(..file.len().min(200));
            let at = [near, file.len() - 1 - near, rng.usize(..file.len())][rng.usize(..3)];
            match rng.u8(..8) {
                0 => _ = file.remove(at),
                1 | 2 => file[at] = [0, 1, 127, 255][rng.usize(..4)],
                3..6 => file[at] ^= 1 << rng.u8(..8),
                _ => file[at] = rng.u8(..),
            }
        }
        // A size that the damage has made vast would only make the test slow.
        let decoded = |it: Picture| (it.working_bytes() < 24 << 20).then(|| decode(&name, &it)).transpose();
        let outcome = open(&name, file.into()).and_then(decoded);
        if let Err(error) = &outcome {
            assert!(matches!(error.kind, ErrorKind::InvalidRequest | ErrorKind::TooLarge), "{name}: {error}");
        }
        outcomes[usize::from(outcome.is_ok())] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 500), "{outcomes:?}");
}
