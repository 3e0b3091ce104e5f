//! Finds external data among the uploaded files, and nowhere else.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use bytes::Bytes;
use millrace_ir::{Error, Result, bail, ensure};

use super::proto;

/// The uploaded file for each location that has one.
pub(super) struct Files<'a>(HashMap<String, &'a Bytes>);

impl<'a> Files<'a> {
    pub fn new(locations: &BTreeSet<String>, uploads: &'a BTreeMap<String, Bytes>) -> Self {
        let plain: HashMap<_, _> = uploads.iter().filter_map(|(name, file)| Some((plain_path(name)?, file))).collect();
        let mut namesakes = HashMap::<_, usize>::new();
        locations.iter().for_each(|location| *namesakes.entry(file_name(location)).or_default() += 1);
        let find = |location: &String| {
            // Browsers and curl send a file without its folder.
            let bare = Some(file_name(location)).filter(|name| namesakes[name] == 1);
            let file = plain.get(location).or_else(|| plain.get(bare?))?;
            Some((location.clone(), *file))
        };
        Self(locations.iter().filter_map(find).collect())
    }

    /// The `size` bytes of a tensor, without a copy.
    pub fn data(&self, tensor: &proto::Tensor, size: usize) -> Result<Bytes> {
        let location = location(tensor)?;
        let Some(file) = self.0.get(&location) else {
            bail!("its data is in the external file '{location}', which must be uploaded with the program");
        };
        let number = |key: &str| {
            let Some(text) = entry(tensor, key) else { return Ok(0) };
            text.parse().map_err(|_| Error::invalid(format!("its {key} in '{location}' is '{text}', not a byte count")))
        };
        let (offset, length): (usize, usize) = (number("offset")?, number("length")?);
        ensure!(length == 0 || length == size, "it takes {size} bytes, but its length in '{location}' is {length}");
        let Some(end) = offset.checked_add(size).filter(|&end| end <= file.len()) else {
            bail!("it takes {size} bytes from offset {offset} of '{location}', which has only {} bytes", file.len());
        };
        Ok(file.slice(offset..end))
    }
}

fn entry<'a>(tensor: &'a proto::Tensor, key: &str) -> Option<&'a str> {
    tensor.external_data.iter().rfind(|entry| entry.key == key).map(|entry| entry.value.as_str())
}

pub(super) fn location(tensor: &proto::Tensor) -> Result<String> {
    let Some(written) = entry(tensor, "location") else { bail!("its external data has no location") };
    plain_path(written).ok_or_else(|| {
        Error::invalid(format!("its external data is at '{written}', which is not a relative path without '..'"))
    })
}

/// A path with only `/` between its names and no `.`, or `None` if it could leave its folder on any system.
pub(crate) fn plain_path(path: &str) -> Option<String> {
    let names: Vec<_> = path.split(['/', '\\']).filter(|name| !matches!(*name, "" | ".")).collect();
    let has_drive = matches!(names.first()?.as_bytes(), [letter, b':', ..] if letter.is_ascii_alphabetic());
    let escapes = has_drive || path.starts_with(['/', '\\']) || names.contains(&"..") || path.contains('\0');
    (!escapes).then(|| names.join("/"))
}

fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::external_files;
    use crate::onnx::testing::{self, external, function, node, value, with_initializers};
    use crate::testing::{import_with, refusal};

    static DATA: [u8; 4] = [1, 2, 3, 4];

    fn read(entries: &[(&str, &str)], upload: &str) -> Result<millrace_ir::Program> {
        import_with(with_initializers([external("w", entries)]), &[(upload, Bytes::from_static(&DATA))])
    }

    #[test]
    fn data_is_a_slice_of_the_upload() {
        let names = [("w.bin", "w.bin"), ("./w.bin", "w.bin"), ("w.bin", "./w.bin"), ("d/w.bin", "d/w.bin")];
        for (location, upload) in names.into_iter().chain([("d/w.bin", "w.bin"), ("d\\w.bin", "d/w.bin")]) {
            let program = read(&[("location", location), ("offset", "1"), ("length", "2")], upload).unwrap();
            assert_eq!(program.literals[0].bytes().unwrap().as_ptr_range(), DATA[1..3].as_ptr_range());
        }
        assert_eq!(read(&[("location", "w.bin")], "w.bin").unwrap().literals[0].bytes().unwrap()[..], [1, 2]);
    }

    #[test]
    fn data_outside_the_upload_is_refused() {
        let cases = [
            (("location", "v.bin"), "external file 'v.bin', which must be uploaded"),
            (("offset", "3"), "from offset 3 of 'w.bin', which has only 4 bytes"),
            (("offset", "18446744073709551615"), "which has only 4 bytes"),
            (("offset", "-1"), "not a byte count"),
            (("length", "3"), "its length in 'w.bin' is 3"),
        ];
        for (entry, expected) in cases {
            let found = refusal(read(&[("location", "w.bin"), entry], "w.bin"));
            assert!(found.starts_with("InvalidProgram: tensor 'w'") && found.contains(expected), "{found}");
        }
        for location in ["/w.bin", "../w.bin", "d/../w.bin", "..\\w.bin", "C:\\w.bin", "\\\\host\\w.bin", "", "."] {
            assert!(refusal(read(&[("location", location)], location)).contains("not a relative path"), "{location}");
            assert!(external_files(&with_initializers([external("w", &[("location", location)])])).is_err());
        }
    }

    #[test]
    fn a_bare_name_must_be_unambiguous() {
        let file =
            with_initializers([external("w", &[("location", "a/w.bin")]), external("v", &[("location", "w.bin")])]);
        assert!(refusal(import_with(file, &[("w.bin", Bytes::from_static(&DATA))])).contains("'a/w.bin'"));
    }

    #[test]
    fn tensors_cannot_multiply_one_file() {
        let tensors = (0..400).map(|index| proto::Tensor {
            dims: vec![1 << 20],
            ..external(&format!("w{index}"), &[("location", "w.bin")])
        });
        let outcome = import_with(with_initializers(tensors), &[("w.bin", vec![0; 1 << 20].into())]);
        assert!(refusal(outcome).contains("expands to more than"));
    }

    #[test]
    fn files_are_listed_wherever_they_are_used() {
        let constant = |location| node("y = Constant()", [value(external("w", &[("location", location)]))]);
        let nodes = [constant("./b/w.bin"), constant("b/w.bin"), node("z = f.F()", [])];
        let file = testing::file(nodes, [function("y = F()", [constant("a.bin")])]);
        assert_eq!(external_files(&file).unwrap(), ["a.bin", "b/w.bin"]);
        assert_eq!(external_files(&Bytes::from_static(b"{}")), Ok(Vec::new()));
    }
}
