//! Convolutions on cuDNN, with descriptors and algorithms chosen once for each shape.
//!
//! Whatever cuDNN refuses is left to the project's own kernel, so nothing here fails a request.

use std::collections::HashMap;
use std::ptr::from_ref;

use cudarc::cudnn::sys::{
    self, cudnnConvolutionFwdAlgo_t as Algorithm, cudnnDataType_t as DataType, cudnnMathType_t as Math,
    cudnnStatus_t as Status, cudnnTensorFormat_t as Format,
};
use millrace_ir::DType;

use super::Precision;
use super::foreign::Owned;
use super::libraries::DNN;
use super::memory::DeviceMemory;
use super::stream::Stream;
use crate::command::{Convolution, ConvolutionShape};

const CACHED_SHAPES: usize = 2048;

/// cuDNN's kernels may load 16 bytes at a time, and this interface has no way to say that they cannot.
const ALIGNMENT: u64 = 16;

/// Opens the library, and gives its version.
pub fn open(driver_major: i32) -> Result<usize, String> {
    DNN.open(driver_major)?;
    // SAFETY: the symbol was just found.
    let version = unsafe { sys::cudnnGetVersion() };
    if version < 90000 { Err(format!("cuDNN's version is {version}, and 9 or later is needed")) } else { Ok(version) }
}

struct Solution {
    input: Owned<sys::cudnnTensorStruct, Status>,
    weights: Owned<sys::cudnnFilterStruct, Status>,
    result: Owned<sys::cudnnTensorStruct, Status>,
    operation: Owned<sys::cudnnConvolutionStruct, Status>,
    algorithm: Algorithm,
}

pub struct Dnn {
    /// `None` for a shape that was refused.
    solutions: HashMap<(ConvolutionShape, Precision), Option<Solution>>,
    handle: Owned<sys::cudnnContext, Status>,
}

impl Dnn {
    /// The library must be open, and the stream must outlive this.
    pub fn new(stream: &Stream) -> Result<Self, String> {
        // SAFETY: the handle is paired with its destructor, and the stream is alive.
        unsafe {
            let handle = Owned::new(|raw| check("cudnnCreate", sys::cudnnCreate(raw)), sys::cudnnDestroy)?;
            check("cudnnSetStream", sys::cudnnSetStream(handle.raw(), stream.raw().cast()))?;
            Ok(Self { solutions: HashMap::new(), handle })
        }
    }

    /// Says whether cuDNN took the work. `workspace` has the same size every time.
    pub fn convolve(&mut self, convolution: &Convolution, precision: Precision, workspace: &DeviceMemory) -> bool {
        let Convolution { shape, input, weights, result, .. } = convolution;
        if !(input | weights | result).is_multiple_of(ALIGNMENT) {
            return false;
        }
        if self.solutions.len() >= CACHED_SHAPES {
            self.solutions.clear();
        }
        let handle = self.handle.raw();
        let refused =
            |reason: &String| tracing::info!(?shape, reason, "using Millrace's convolution in place of cuDNN's");
        let solve = || solve(handle, shape, precision, workspace.len).inspect_err(refused).ok();
        let known = self.solutions.entry((shape.clone(), precision)).or_insert_with(solve);
        let Some(solution) = known else { return false };
        // SAFETY: the descriptors are alive, the scales are FP32 for both types and are read before the call returns,
        // and all other pointers are to device memory.
        let status = unsafe {
            sys::cudnnConvolutionForward(
                handle,
                from_ref(&1f32).cast(),
                solution.input.raw(),
                *input as _,
                solution.weights.raw(),
                *weights as _,
                solution.operation.raw(),
                solution.algorithm,
                workspace.address as _,
                workspace.len,
                from_ref(&0f32).cast(),
                solution.result.raw(),
                *result as _,
            )
        };
        if let Err(reason) = check("cudnnConvolutionForward", status) {
            refused(&reason);
            *known = None;
        }
        known.is_some()
    }
}

fn solve(
    handle: sys::cudnnHandle_t,
    shape: &ConvolutionShape,
    precision: Precision,
    workspace: usize,
) -> Result<Solution, String> {
    let mut solution = describe(shape, precision)?;
    let (input, weights, operation, result) =
        (solution.input.raw(), solution.weights.raw(), solution.operation.raw(), solution.result.raw());
    // SAFETY: zeros are a valid result.
    let mut ranked: [sys::cudnnConvolutionFwdAlgoPerf_t; 8] = unsafe { std::mem::zeroed() };
    let (most, mut found) = (ranked.len() as i32, 0);
    // SAFETY: the descriptors are alive, and the array is as long as is said.
    let status = unsafe {
        let ranked = ranked.as_mut_ptr();
        sys::cudnnGetConvolutionForwardAlgorithm_v7(handle, input, weights, operation, result, most, &mut found, ranked)
    };
    check("cudnnGetConvolutionForwardAlgorithm_v7", status)?;
    // The ranking's sizes may be for another kind of arithmetic than the descriptor's, so each is asked for again.
    let fits = |algorithm: &Algorithm| {
        let mut bytes = 0;
        // SAFETY: the descriptors are alive.
        let status = unsafe {
            sys::cudnnGetConvolutionForwardWorkspaceSize(
                handle, input, weights, operation, result, *algorithm, &mut bytes,
            )
        };
        status == Status::CUDNN_STATUS_SUCCESS && bytes <= workspace
    };
    let usable = ranked.iter().take(found as usize).filter(|it| it.status == Status::CUDNN_STATUS_SUCCESS);
    let best = usable.map(|it| it.algo).filter(sums_each_window).find(fits);
    solution.algorithm = best.ok_or("no algorithm fits")?;
    Ok(solution)
}

/// The others, FFT and Winograd, spread a NaN or an outlier's rounding over results that do not depend on it.
fn sums_each_window(algorithm: &Algorithm) -> bool {
    matches!(
        algorithm,
        Algorithm::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM
            | Algorithm::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM
            | Algorithm::CUDNN_CONVOLUTION_FWD_ALGO_GEMM
            | Algorithm::CUDNN_CONVOLUTION_FWD_ALGO_DIRECT
    )
}

fn describe(shape: &ConvolutionShape, precision: Precision) -> Result<Solution, String> {
    let format = if shape.channels_last { Format::CUDNN_TENSOR_NHWC } else { Format::CUDNN_TENSOR_NCHW };
    let (data, math) = match (shape.dtype, precision) {
        (DType::F16, _) => (DataType::CUDNN_DATA_HALF, Math::CUDNN_TENSOR_OP_MATH),
        (_, Precision::Exact) => (DataType::CUDNN_DATA_FLOAT, Math::CUDNN_FMA_MATH),
        // cuDNN's default allows TF32.
        (_, Precision::Tf32) => (DataType::CUDNN_DATA_FLOAT, Math::CUDNN_DEFAULT_MATH),
        (_, Precision::Fp16) => (DataType::CUDNN_DATA_FLOAT, Math::CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION),
    };
    // SAFETY: each descriptor is paired with its destructor, and is alive when it is set.
    unsafe {
        let tensor = |[n, c, h, w]: [i32; 4]| {
            let create = |raw: &mut _| check("cudnnCreateTensorDescriptor", sys::cudnnCreateTensorDescriptor(raw));
            let tensor = Owned::new(create, sys::cudnnDestroyTensorDescriptor)?;
            let status = sys::cudnnSetTensor4dDescriptor(tensor.raw(), format, data, n, c, h, w);
            check("cudnnSetTensor4dDescriptor", status).map(|()| tensor)
        };

        let create = |raw: &mut _| check("cudnnCreateFilterDescriptor", sys::cudnnCreateFilterDescriptor(raw));
        let weights = Owned::new(create, sys::cudnnDestroyFilterDescriptor)?;
        let [k, c, h, w] = shape.weights;
        check("cudnnSetFilter4dDescriptor", sys::cudnnSetFilter4dDescriptor(weights.raw(), data, format, k, c, h, w))?;

        let create =
            |raw: &mut _| check("cudnnCreateConvolutionDescriptor", sys::cudnnCreateConvolutionDescriptor(raw));
        let operation = Owned::new(create, sys::cudnnDestroyConvolutionDescriptor)?;
        let (raw, mode) = (operation.raw(), sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION);
        let ([ph, pw], [sh, sw], [dh, dw]) = (shape.pads, shape.strides, shape.dilations);
        let status =
            sys::cudnnSetConvolution2dDescriptor(raw, ph, pw, sh, sw, dh, dw, mode, DataType::CUDNN_DATA_FLOAT);
        check("cudnnSetConvolution2dDescriptor", status)?;
        check("cudnnSetConvolutionGroupCount", sys::cudnnSetConvolutionGroupCount(raw, shape.groups))?;
        check("cudnnSetConvolutionMathType", sys::cudnnSetConvolutionMathType(raw, math))?;

        let algorithm = Algorithm::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM;
        Ok(Solution { input: tensor(shape.input)?, weights, result: tensor(shape.result)?, operation, algorithm })
    }
}

fn check(call: &str, status: Status) -> Result<(), String> {
    if status == Status::CUDNN_STATUS_SUCCESS { Ok(()) } else { Err(format!("{call} gave status {}", status as u32)) }
}
