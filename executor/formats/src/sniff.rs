//! Tells what a file is from its first bytes.

use encoding_rs::UTF_8;

const HEAD_BYTES: usize = 4096;

/// Files that people upload by mistake: the offset of a signature, the signature, and what to say.
const SIGNATURES: &[(usize, &[u8], &str)] = &[
    (0, b"version https://git-lfs", "a Git LFS pointer; run `git lfs pull` to get the ONNX file that it stands for"),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch or Keras model; export it to ONNX, or unpack it"),
    (
        4,
        b"\0\0\0\0{\"",
        "a safetensors file, which holds weights but no graph; send it with its config.json, or export to ONNX",
    ),
    (0, b"GGUF", "a GGUF file; use the original checkpoint, as hf://OWNER/REPO, or export it to ONNX"),
    (0, b"\x89HDF", "an HDF5 file, such as a Keras model; convert it to ONNX"),
    (4, b"TFL3", "a TFLite model; convert it to ONNX"),
    (4, b"ORTM", "in ONNX Runtime's own format; upload the ONNX file that it was made from"),
    (0, b"\x1F\x8B", "compressed with gzip; unpack it and upload the ONNX file"),
];

/// No ONNX file starts as JSON does: none of these bytes is the key of one of a model's fields.
pub fn is_json(file: &[u8]) -> bool {
    matches!(first_character(file), None | Some('{' | '[')) && mistake(file).is_none()
}

/// What a file is instead of a program. Only a guess, so it is for files that cannot be read.
pub(crate) fn mistake(file: &[u8]) -> Option<&'static str> {
    let signed = SIGNATURES.iter().find(|(at, mark, _)| file.get(*at..).is_some_and(|rest| rest.starts_with(mark)));
    signed.map(|signature| signature.2).or(match (file, first_character(file)) {
        ([0x80, 2..=5, ..], _) => Some("a Python pickle, such as a PyTorch or scikit-learn model; export it to ONNX"),
        (_, None) if file.len() <= HEAD_BYTES => Some("empty; send an ONNX file or a JSON program"),
        (_, Some('<')) => Some("an HTML or XML page; download the ONNX file itself, not the page that shows it"),
        (_, Some('@')) => Some("a file's name; with curl, send the file itself by `--data-binary @model.onnx`"),
        _ => None,
    })
}

/// The first that is not blank, if the file's head has one.
fn first_character(file: &[u8]) -> Option<char> {
    let head = UTF_8.decode(&file[..file.len().min(HEAD_BYTES)]).0;
    head.chars().find(|&each| !each.is_ascii_whitespace() && each != '\0')
}

#[cfg(test)]
mod tests {
    use crate::testing::check_refusals;

    #[test]
    fn other_files_are_explained() {
        check_refusals::<&[u8]>([
            (&b""[..], "InvalidProgram: the program is empty"),
            (b" \r\n", "empty"),
            (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
            (b"PK\x03\x04\0\0\0\0", "PyTorch or Keras model; export it to ONNX"),
            (b"\x80\x02}q\0", "pickle"),
            (b"\x08\0\0\0\0\0\0\0{\"a\": 1}", "safetensors"),
            (b"{\0\0\0\0\0\0\0{\"a\": 1}", "safetensors"),
            (b"GGUF\x03\0\0\0", "GGUF"),
            (b"\x89HDF\r\n\x1a\n", "HDF5"),
            (b"\x1c\0\0\0TFL3", "TFLite"),
            (b"\x14\0\0\0ORTM", "ONNX Runtime's own format"),
            (b"\x1f\x8b\x08\0", "gzip"),
            (b"\n<!DOCTYPE html>", "HTML"),
            (b"\xFF\xFE<\0p\0>\0", "HTML"),
            (b"\0{\0}", "byte-order mark"),
            (b"@model.onnx", "--data-binary"),
            (b"{\0}\0", "byte-order mark"),
            (b"model.onnx", "neither an ONNX file nor a JSON program"),
            (b"\x08\x07\x3a\x7f\x0a", "cut short after 5 bytes"),
            (b"\x08\x07", "no graph"),
            (b"\x08\x07\x3a\x02\x0a\x7f", "damaged"),
            (b"\x08\x07\x3a\x05\x0a\x03\x0a\x01\xff", "damaged"),
        ]);
    }
}
