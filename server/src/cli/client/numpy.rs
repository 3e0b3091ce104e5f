//! Reads NumPy's `.npy` files, and the `.npz` archives that hold them.

use std::io::{Cursor, Read};

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes};
use millrace_ir::{DType, MAX_RANK, Op, Tensor, Text, element_count};
use npyz::{Endianness, NpyHeader, Order, TypeChar};

use super::request::largest_input;
use crate::cli::terminal::size;

const ARRAY_MARK: &[u8] = b"\x93NUMPY";
/// NumPy's own limit.
const MAX_HEADER_BYTES: u64 = 10_000;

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

/// Takes the header off a file. `npyz` allocates whatever length is claimed, and its parser's time doubles with each
/// nested bracket, so both are bounded first.
fn take_header(file: &mut Bytes) -> Result<NpyHeader> {
    let mut rest = file.strip_prefix(ARRAY_MARK).context("it is not a NumPy array")?;
    let len = rest.try_get_u16().and_then(|version| rest.try_get_uint_le(if version >> 8 == 1 { 2 } else { 4 }));
    let len = len.ok().filter(|&len| len <= rest.len() as u64).context("its header is cut short")?;
    // The dictionary and the shape take one bracket each, and a unit of time has a third.
    let brackets = rest[..len as usize].iter().filter(|byte| b"{([".contains(byte)).count();
    ensure!(len <= MAX_HEADER_BYTES && brackets <= 3, "its dtype is structured, or its header is damaged");
    NpyHeader::from_reader(file.reader()).ok().context("its header is damaged")
}

fn array(mut file: Bytes) -> Result<Tensor> {
    let header = take_header(&mut file)?;
    ensure!(header.shape().len() <= MAX_RANK, "it has more than {MAX_RANK} axes");
    let mut shape = header.shape().iter().map(|&size| size.try_into()).collect::<Result<Vec<usize>, _>>()?;
    let is_column_major = header.order() == Order::Fortran;
    if is_column_major {
        shape.reverse();
    }

    let npyz::DType::Plain(descr) = header.dtype() else { bail!("its dtype is structured") };
    let element = descr.num_bytes().unwrap_or(0);
    let named = |prefix: &str| DType::from_name(&format!("{prefix}{}", 8 * element));
    // The type, and the bytes of each number in an element.
    let (dtype, unit) = match descr.type_char() {
        TypeChar::Bool => (Some(DType::Bool), 1),
        TypeChar::Float => (named("FP"), element),
        TypeChar::Int => (named("INT"), element),
        TypeChar::Uint => (named("UINT"), element),
        TypeChar::ByteStr if element > 0 => (Some(DType::Text), 1),
        TypeChar::UnicodeStr if element > 0 => (Some(DType::Text), 4),
        TypeChar::Object => bail!("it holds pickled Python objects; save text with dtype=str"),
        _ => (None, 0),
    };
    let dtype = dtype.with_context(|| format!("its dtype \"{descr}\" is not supported"))?;
    let expected = element_count(&shape)?.saturating_mul(element);
    ensure!(file.len() == expected, "its shape takes {expected} bytes, but it has {}", file.len());
    if descr.endianness() == Endianness::Big {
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
    fn a_lying_header_is_refused_at_once() {
        let file = |descr: &str, shape: &str| {
            let header = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}");
            [ARRAY_MARK, &[2, 0], &(header.len() as u32).to_le_bytes(), header.as_bytes(), &[0; 4]].concat()
        };
        assert_eq!(array(file("'<f4'", "(1,)").into()).unwrap().data::<f32>(), [0.0]);
        for (file, words) in [
            ([ARRAY_MARK, &[2, 0, 255, 255, 255, 255]].concat(), "cut short"),
            (file("'<f4'", "(1000000000,)"), "but it has 4"),
            (file("'<U4000000000'", "(1,)"), "but it has 4"),
            (file("'<f4'", "(4294967296, 4294967296, 4294967296)"), "too"),
            (file("'<f4'", "(-1,)"), "damaged"),
            (file("'<f4'", &"(".repeat(5000)), "damaged"),
            (file("'<f4'", &format!("({}1,)", "-".repeat(9001))), "damaged"),
            (file("[('a', '<f4')]", "(1,)"), "structured"),
            (file("'<M8[s]'", "(1,)"), "\"<M8[s]\" is not supported"),
        ] {
            let error = array(file.into()).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }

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
