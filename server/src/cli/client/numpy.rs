//! Reads NumPy's `.npy` files, and the `.npz` archives that hold them.

use std::io::{Cursor, Read};

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes};
use millrace_ir::{DType, MAX_RANK, Op, Tensor, Text, element_count};

use super::request::largest_input;
use crate::cli::terminal::size;

const ARRAY_MARK: &[u8] = b"\x93NUMPY";

/// The arrays with their names, or `None` if the file is of another kind. One with no name is `arr_0`, as in NumPy.
pub fn read(file: &Bytes) -> Result<Option<Vec<(String, Tensor)>>> {
    if file.starts_with(ARRAY_MARK) {
        return Ok(Some(vec![("arr_0".into(), array(file.clone())?)]));
    }
    if !file.starts_with(b"PK") {
        return Ok(None);
    }
    let mut archive = zip::ZipArchive::new(Cursor::new(&file[..])).context("the .npz is damaged or cut short")?;
    let (mut arrays, limit) = (Vec::new(), largest_input());
    let mut room = limit;
    for index in 0..archive.len() {
        let entry = archive.by_index(index)?;
        let (name, len) = (String::from_utf8_lossy(entry.name_raw()).into_owned(), entry.size());
        let name = name.strip_suffix(".npy").unwrap_or(&name);
        room = room.checked_sub(len).with_context(|| format!("it unpacks to more than {}", size(limit)))?;
        let mut bytes = Vec::new();
        // Reading to the end is what checks the checksum.
        let unpacked = entry.take(len + 1).read_to_end(&mut bytes).map_err(anyhow::Error::from);
        let tensor = unpacked.and_then(|_| array(bytes.into())).with_context(|| format!("array {name:?}"))?;
        arrays.push((name.to_owned(), tensor));
    }
    Ok(Some(arrays))
}

/// A Python dictionary, such as `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
struct Header<'a> {
    descr: &'a str,
    is_column_major: bool,
    shape: Vec<usize>,
}

impl<'a> Header<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let value = |key: &str| Some(text.split_once(&format!("'{key}':"))?.1.trim_start());
        let sizes = value("shape")?.strip_prefix('(')?.split_once(')')?.0.split(',').map(str::trim);
        Some(Self {
            descr: value("descr")?.strip_prefix('\'').and_then(|it| it.split('\'').next()).unwrap_or("structured"),
            is_column_major: value("fortran_order")?.starts_with("True"),
            shape: sizes.filter(|size| !size.is_empty()).map(|size| size.parse().ok()).collect::<Option<_>>()?,
        })
    }
}

fn array(mut file: Bytes) -> Result<Tensor> {
    ensure!(file.starts_with(ARRAY_MARK), "it is not a NumPy array");
    file.advance(ARRAY_MARK.len());
    let header_len = file.try_get_u16().and_then(|version| file.try_get_uint_le(if version >> 8 == 1 { 2 } else { 4 }));
    let header_len = header_len.ok().filter(|&len| len <= file.len() as u64).context("its header is cut short")?;
    let header = String::from_utf8_lossy(&file.split_to(header_len as usize)).into_owned();
    let Header { descr, is_column_major, mut shape } = Header::parse(&header).context("its header is damaged")?;
    ensure!(shape.len() <= MAX_RANK, "it has more than {MAX_RANK} axes");
    if is_column_major {
        shape.reverse();
    }

    let (kind, width) = descr.trim_start_matches(['<', '>', '|', '=']).split_at_checked(1).unwrap_or_default();
    let width = usize::from(width.parse::<u16>().unwrap_or(0));
    let named = |prefix: &str| DType::from_name(&format!("{prefix}{}", 8 * width));
    // The type, and the bytes of an element and of a number in it.
    let (dtype, element, unit) = match kind {
        "b" => (Some(DType::Bool), 1, 1),
        "f" => (named("FP"), width, width),
        "i" => (named("INT"), width, width),
        "u" => (named("UINT"), width, width),
        "S" if width > 0 => (Some(DType::Text), width, 1),
        "U" if width > 0 => (Some(DType::Text), 4 * width, 4),
        "O" => bail!("it holds pickled Python objects; save text with dtype=str"),
        _ => (None, 0, 0),
    };
    let dtype = dtype.with_context(|| format!("its dtype {descr:?} is not supported"))?;
    let expected = element_count(&shape)?.saturating_mul(element);
    ensure!(file.len() == expected, "its shape takes {expected} bytes, but it has {}", file.len());
    if descr.starts_with('>') {
        file = file.chunks(unit).flat_map(|number| number.iter().rev().copied()).collect();
    }
    let tensor = match dtype {
        DType::Text => Tensor::from_texts(shape, file.chunks(element).map(|it| text(it, unit)).collect::<Result<_>>()?),
        _ => Tensor::from_bytes(dtype, shape, file),
    }?;
    Ok(if is_column_major { millrace_ops::evaluate(&Op::new("Transpose"), &[Some(tensor.view())])? } else { tensor })
}

/// Bytes, or code points of 4 bytes each, padded with zeros.
fn text(padded: &[u8], unit: usize) -> Result<Text> {
    let len = padded.iter().rposition(|&byte| byte != 0).map_or(0, |last| (last + 1).next_multiple_of(unit));
    if unit == 1 {
        return Ok(Text::copy_from_slice(&padded[..len]));
    }
    let characters = padded[..len].as_chunks().0.iter().map(|&point| char::from_u32(u32::from_le_bytes(point)));
    Ok(characters.collect::<Option<String>>().context("its text is not Unicode")?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mutated_array_is_read_or_refused() {
        let header = "{'descr': '>U1', 'fortran_order': True, 'shape': (2, 2), }";
        let sound =
            [ARRAY_MARK, &[1, 0, header.len() as u8, 0], header.as_bytes(), b"\0\0\0a\0\0\0b\0\0\0\xe9\0\0\0\0"];
        let sound = sound.concat();
        assert_eq!(array(sound.clone().into()).unwrap().data::<Text>(), ["a", "é", "b", ""]);

        let mut random = fastrand::Rng::with_seed(1);
        let mut refused = 0;
        for _ in 0..20_000 {
            let mut file = sound.clone();
            for _ in 0..random.usize(1..4) {
                file[random.usize(..sound.len())] = *random.choice(b"'(),<>0124789 SUOfiub\xc3\xff\0").unwrap();
            }
            file.truncate(random.usize(..8 * sound.len()));
            refused += usize::from(array(file.into()).is_err());
        }
        assert!((10_000..20_000).contains(&refused), "{refused}");
    }
}
