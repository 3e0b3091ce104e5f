//! Tokens as the tensors that a text model takes.

use millrace_ir::{Axis, DType, Result, Tensor, TensorSpec, bail, ensure};

use crate::Encoded;

/// The shortest text is padded to a fixed length, before its tensors are charged.
const MAX_FIXED_LENGTH: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Ids,
    Mask,
    Types,
    Positions,
    PoolingMask,
}

/// A model's inputs, all of which are made from tokens.
pub struct Feeds {
    inputs: Vec<(String, Role, DType)>,
    /// The one length that the model takes, to which tokens are padded.
    pub fixed_length: Option<usize>,
}

impl Feeds {
    /// `pooling_mask` names the input, if there is one, that says which tokens are pooled.
    pub fn of(inputs: &[TensorSpec], pooling_mask: &str) -> Result<Self> {
        let mut feeds = Self { inputs: Vec::new(), fixed_length: None };
        for TensorSpec { name, dtype, shape, .. } in inputs {
            let role = match name.as_str() {
                "input_ids" => Role::Ids,
                "attention_mask" | "input_mask" => Role::Mask,
                "token_type_ids" | "segment_ids" => Role::Types,
                "position_ids" => Role::Positions,
                _ if name == pooling_mask => Role::PoolingMask,
                _ => bail!(
                    "the input '{name}' cannot be made from text, as input_ids, attention_mask, token_type_ids and \
                     position_ids can"
                ),
            };
            ensure!(matches!(dtype, DType::I32 | DType::I64), "the input '{name}' must be INT64 or INT32");
            match shape.as_deref() {
                Some([Axis::Fixed(0 | 2..), _] | [] | [_] | [_, _, _, ..]) => {
                    bail!("the input '{name}' must take one row of tokens, with the shape [batch, sequence]")
                }
                Some([_, Axis::Fixed(length)]) => {
                    let other = *feeds.fixed_length.get_or_insert(*length);
                    ensure!(other == *length, "the input '{name}' takes {length} tokens, but another takes {other}");
                    ensure!(*length <= MAX_FIXED_LENGTH, "the input '{name}' takes over {MAX_FIXED_LENGTH} tokens");
                }
                _ => {}
            }
            feeds.inputs.push((name.clone(), role, *dtype));
        }
        let has = |wanted| feeds.inputs.iter().any(|(_, role, _)| *role == wanted);
        ensure!(has(Role::Ids), "the model has no input 'input_ids'");
        ensure!(feeds.fixed_length.is_none() || has(Role::Mask), "a model of one length needs an attention_mask");
        Ok(feeds)
    }

    /// The first `unpooled` tokens are left out of an embedding.
    pub fn tensors(&self, tokens: &Encoded, unpooled: usize, pad: u32) -> Vec<(String, Tensor)> {
        let (count, length) = (tokens.ids.len(), self.fixed_length.unwrap_or(tokens.ids.len()));
        let element = |role, place: usize| match role {
            Role::Ids => tokens.ids.get(place).copied().unwrap_or(pad),
            Role::Mask => u32::from(place < count),
            Role::Types => tokens.types.get(place).copied().unwrap_or(0),
            Role::Positions => place as u32,
            Role::PoolingMask => u32::from((unpooled..count).contains(&place)),
        };
        let tensor = |(name, role, dtype): &(String, Role, DType)| {
            let (elements, shape) = ((0..length).map(|place| element(*role, place)), vec![1, length]);
            let tensor = match dtype {
                DType::I32 => Tensor::from_vec(shape, elements.map(|element| element as i32).collect()),
                _ => Tensor::from_vec(shape, elements.map(i64::from).collect()),
            };
            (name.clone(), tensor)
        };
        self.inputs.iter().map(tensor).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fixed_lengths_must_agree_and_be_possible() {
        let length = |ids, mask| {
            let inputs = [("input_ids", ids), ("attention_mask", mask)].map(|(name, length)| {
                let shape = Some(vec![Axis::Free, Axis::Fixed(length)]);
                TensorSpec { name: name.into(), dtype: DType::I64, shape, default: None }
            });
            Feeds::of(&inputs, "").map(|feeds| feeds.fixed_length).map_err(|error| error.message)
        };
        assert_eq!(length(8, 8), Ok(Some(8)));
        assert_eq!(length(8, 16), Err("the input 'attention_mask' takes 16 tokens, but another takes 8".into()));
        assert_eq!(length(1 << 40, 1 << 40), Err("the input 'input_ids' takes over 1048576 tokens".into()));
    }
}
