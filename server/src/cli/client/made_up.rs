//! Inputs for a benchmark, made up from a version's signature.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use millrace_engine::catalog::Dimension;
use millrace_ir::{DType, Tensor, Text, byte_size};
use millrace_ops::fused::cast;

use super::request::largest_input;
use crate::api::VersionInfo;
use crate::cli::terminal::{list, size};

pub type Shapes = Vec<(String, Vec<usize>)>;

/// `INPUT:1,3,224,224`.
pub fn parse_shape(text: &str) -> Result<(String, Vec<usize>)> {
    let parsed = text.rsplit_once([':', '=']).and_then(|(name, sizes)| {
        let sizes = sizes.split([',', 'x']).filter(|size| !size.is_empty()).map(|size| size.parse().ok());
        Some((name.into(), sizes.collect::<Option<_>>()?))
    });
    parsed.context("write INPUT:SIZES, as in pixels:1,3,224,224")
}

/// By input. A dimension takes its size from `shapes`, `dims` or `typical_dims`, or is 1 if it leads and otherwise 128.
pub fn choose_shapes(version: &VersionInfo, dims: &[(String, usize)], shapes: &Shapes) -> Result<Shapes> {
    let mut named = BTreeMap::new();
    let axes = version.inputs.iter().flat_map(|input| input.shape.iter().flatten().enumerate());
    for (axis, dimension) in axes {
        if let Dimension::Name(name) = dimension {
            let typical = version.settings.get("typical_dims").and_then(|dims| dims[name].as_u64());
            named.entry(name).or_insert(typical.map_or(usual_size(axis), |size| size as usize));
        }
    }
    for (name, size) in dims {
        ensure!(named.contains_key(name), "--dims: the inputs have no dimension {name:?}, only {:?}", named.keys());
        named.insert(name, *size);
    }
    for (name, sizes) in shapes {
        let names = || list(version.inputs.iter().map(|input| &input.name), 16);
        let input = version.inputs.iter().find(|input| input.name == *name);
        let input = input.with_context(|| format!("--shape: the model has no input {name:?}, only {}", names()))?;
        for (dimension, &size) in input.shape.iter().flatten().zip(sizes) {
            if let Dimension::Name(name) = dimension {
                named.insert(name, size);
            }
        }
    }
    let size = |(axis, dimension): (usize, &Dimension)| match dimension {
        Dimension::Name(name) => named[name],
        _ => dimension.fixed_size().unwrap_or(usual_size(axis)),
    };
    let all = version.inputs.iter().map(|input| {
        let given = shapes.iter().rfind(|(name, _)| *name == input.name).map(|(_, sizes)| sizes.clone());
        let declared = || Some(input.shape.as_ref()?.iter().enumerate().map(size).collect());
        (input.name.clone(), given.or_else(declared).unwrap_or(vec![1]))
    });
    Ok(all.collect())
}

fn usual_size(axis: usize) -> usize {
    if axis == 0 { 1 } else { 128 }
}

/// Floats are random, from 0 to 1. Integers and flags may be indices, lengths or masks, and are all `whole`.
pub fn tensors(version: &VersionInfo, shapes: &Shapes, whole: u8) -> Result<Vec<(String, Tensor)>> {
    let (mut tensors, mut random, limit) = (Vec::new(), fastrand::Rng::with_seed(0), largest_input().min(1 << 30));
    let mut room = limit;
    for (input, (name, shape)) in version.inputs.iter().zip(shapes) {
        let dtype = DType::from_name(&input.datatype);
        let dtype =
            dtype.with_context(|| format!("cannot make up {name:?}, of type {}; use --input", input.datatype))?;
        let bytes = byte_size(dtype, shape).unwrap_or(usize::MAX);
        room = room.checked_sub(bytes as u64).with_context(|| format!("the inputs would take over {}", size(limit)))?;
        let (count, shape) = (bytes / dtype.size(), shape.clone());
        let tensor = match dtype {
            DType::Text => Tensor::from_texts(shape, vec![Text::from("text"); count]),
            _ if dtype.is_float() => {
                cast(Tensor::from_vec(shape, (0..count).map(|_| random.f32()).collect()).view(), dtype)
            }
            _ => cast(Tensor::from_vec(shape, vec![whole; count]).view(), dtype),
        };
        tensors.push((name.clone(), tensor?));
    }
    Ok(tensors)
}
