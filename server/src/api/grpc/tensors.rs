//! From an inference message to the inference function's terms.

use std::collections::BTreeMap;

use bytes::Bytes;
use millrace_engine::error::{Error, Result};
use millrace_engine::sequences::SequenceId;
use millrace_ir::{DType, Element, Tensor};

use crate::protocol::DecodedRequest;
use crate::protocol::messages::infer_parameter::ParameterChoice;
use crate::protocol::messages::{InferParameter, InferTensor, InferTensorContents, ModelInferRequest};
use crate::wire::{self, Admit, Layout, RequestParameters};

/// Unknown parameters are ignored, since clients add their own.
pub fn inference(request: ModelInferRequest, admit: &mut Admit<'_>) -> Result<DecodedRequest> {
    let ModelInferRequest { parameters, inputs, outputs, raw_input_contents: raw, .. } = request;
    if !raw.is_empty() && raw.len() != inputs.len() {
        let (inputs, raw) = (inputs.len(), raw.len());
        return Err(Error::invalid(format!("{inputs} inputs need as many raw_input_contents, and there are {raw}")));
    }
    let mut decoded = DecodedRequest::new(Parameters(&parameters).of_request()?.into_inference()?);
    let mut raw = raw.into_iter();
    for mut input in inputs {
        let name = std::mem::take(&mut input.name);
        let tensor = tensor(input, raw.next(), admit).map_err(|error| error.within(format_args!("input {name:?}")))?;
        decoded.inference.inputs.push((name, tensor));
    }
    for output in outputs {
        decoded.ask_for(output.name, Parameters(&output.parameters).number("classification")?);
    }
    Ok(decoded)
}

struct Parameters<'a>(&'a BTreeMap<String, InferParameter>);

impl Parameters<'_> {
    fn of_request(&self) -> Result<RequestParameters> {
        let sequence_id = match self.get("sequence_id") {
            Some(ParameterChoice::StringParam(text)) => Some(SequenceId::Text(text.clone())),
            _ => self.number("sequence_id")?.map(SequenceId::Number),
        };
        Ok(RequestParameters {
            timeout: self.number("timeout")?,
            priority: self.number("priority")?,
            sequence_id,
            sequence_start: self.flag("sequence_start")?,
            sequence_end: self.flag("sequence_end")?,
            binary_data_output: None,
        })
    }

    fn get(&self, name: &str) -> Option<&ParameterChoice> {
        self.0.get(name)?.parameter_choice.as_ref()
    }

    fn number(&self, name: &str) -> Result<Option<u64>> {
        match self.get(name) {
            None => Ok(None),
            Some(&ParameterChoice::Uint64Param(number)) => Ok(Some(number)),
            Some(&ParameterChoice::Int64Param(number @ 0..)) => Ok(Some(number as u64)),
            Some(_) => Err(Error::invalid(format!("parameter {name:?} must be a whole number from 0"))),
        }
    }

    fn flag(&self, name: &str) -> Result<Option<bool>> {
        match self.get(name) {
            None => Ok(None),
            Some(&ParameterChoice::BoolParam(flag)) => Ok(Some(flag)),
            Some(_) => Err(Error::invalid(format!("parameter {name:?} must be a bool_param"))),
        }
    }
}

fn tensor(input: InferTensor, raw: Option<Bytes>, admit: &mut Admit<'_>) -> Result<Tensor> {
    let (layout, contents) = (Layout::new(&input.datatype, &input.shape)?, input.contents.unwrap_or_default());
    match raw {
        Some(_) if count(&contents) > 0 => Err(Error::invalid("it has both contents and raw_input_contents; send one")),
        Some(raw) => wire::binary::decode(layout, raw, admit),
        None => {
            admit(layout.count.min(count(&contents)) * layout.dtype.size())?;
            from_contents(layout, contents)
        }
    }
}

fn count(all: &InferTensorContents) -> usize {
    let signed = all.int_contents.len() + all.int64_contents.len();
    let unsigned = all.uint_contents.len() + all.uint64_contents.len();
    let floats = all.fp32_contents.len() + all.fp64_contents.len();
    all.bool_contents.len() + signed + unsigned + floats + all.bytes_contents.len()
}

fn from_contents(layout: Layout, contents: InferTensorContents) -> Result<Tensor> {
    let list = List { given: count(&contents), layout };
    match list.layout.dtype {
        DType::Bool => {
            list.check("bool_contents", contents.bool_contents.len())?;
            Ok(Tensor::from_bools(list.layout.shape, contents.bool_contents))
        }
        DType::U8 => list.tensor::<u8, _>("uint_contents", contents.uint_contents),
        DType::U16 => list.tensor::<u16, _>("uint_contents", contents.uint_contents),
        DType::U32 => list.tensor::<u32, _>("uint_contents", contents.uint_contents),
        DType::U64 => list.tensor::<u64, _>("uint64_contents", contents.uint64_contents),
        DType::I8 => list.tensor::<i8, _>("int_contents", contents.int_contents),
        DType::I16 => list.tensor::<i16, _>("int_contents", contents.int_contents),
        DType::I32 => list.tensor::<i32, _>("int_contents", contents.int_contents),
        DType::I64 => list.tensor::<i64, _>("int64_contents", contents.int64_contents),
        DType::F32 => list.tensor::<f32, _>("fp32_contents", contents.fp32_contents),
        DType::F64 => list.tensor::<f64, _>("fp64_contents", contents.fp64_contents),
        DType::Text => list.tensor::<Bytes, _>("bytes_contents", contents.bytes_contents),
        dtype @ (DType::F16 | DType::BF16) => Err(Error::invalid(format!("{dtype} can only be in raw_input_contents"))),
    }
}

struct List {
    layout: Layout,
    /// The elements in all the lists of the contents.
    given: usize,
}

impl List {
    fn check(&self, field: &str, len: usize) -> Result<()> {
        let Layout { dtype, shape, count } = &self.layout;
        if len != self.given {
            return Err(Error::invalid(format!("the elements of {dtype} go in {field}")));
        }
        if len != *count {
            return Err(Error::invalid(format!("shape {shape:?} holds {count} elements, but {field} has {len}")));
        }
        Ok(())
    }

    fn tensor<T: Element + TryFrom<Wide>, Wide>(self, field: &str, elements: Vec<Wide>) -> Result<Tensor> {
        self.check(field, elements.len())?;
        let mut narrowed = Vec::with_capacity(elements.len());
        for (index, element) in elements.into_iter().enumerate() {
            let misfit = |_| Error::invalid(format!("element {index} of {field} is more than {} can hold", T::DTYPE));
            narrowed.push(T::try_from(element).map_err(misfit)?);
        }
        Ok(Tensor::from_vec(self.layout.shape, narrowed))
    }
}
