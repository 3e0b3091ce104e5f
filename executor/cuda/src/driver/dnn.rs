//! Convolutions on cuDNN, with descriptors and algorithms chosen once for each shape.
//!
//! Whatever cuDNN refuses is left to the project's own kernel, so nothing here fails a request. Only a refusal
//! keeps a shape there: any other failure may pass.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt::{self, Display};
use std::ptr::from_ref;
use std::time::{Duration, Instant};

use cudarc::cudnn::sys::{
    self, cudnnConvolutionFwdAlgo_t as Algorithm, cudnnDataType_t as DataType, cudnnMathType_t as Math,
    cudnnStatus_t as Status, cudnnTensorFormat_t as Format,
};
use millrace_ir::{DType, Error};

use super::Precision;
use super::foreign::Owned;
use super::libraries::DNN;
use super::memory::DeviceMemory;
use super::stream::Stream;
use crate::command::{Command, Convolution, ConvolutionShape, Fusion};

const CACHED_SHAPES: usize = 2048;

/// cuDNN's kernels may load 16 bytes at a time, and this interface has no way to say that they cannot.
const ALIGNMENT: u64 = 16;

/// Starting is slow even when it fails, so it is tried, and a failure is logged, no more often than this.
const RETRY_DELAY: Duration = Duration::from_secs(10);

/// Opens the library, and gives its version.
pub fn open(driver_major: i32) -> Result<usize, String> {
    DNN.open(driver_major)?;
    // SAFETY: the symbol was just found.
    let version = unsafe { sys::cudnnGetVersion() };
    if version < 90000 { Err(format!("cuDNN's version is {version}, and 9 or later is needed")) } else { Ok(version) }
}

enum Failure {
    /// It would be the same the next time.
    Refused(String),
    Failed(String),
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Refused(reason) | Self::Failed(reason)) = self;
        f.write_str(reason)
    }
}

struct Solution {
    input: Owned<sys::cudnnTensorStruct, Status>,
    weights: Owned<sys::cudnnFilterStruct, Status>,
    result: Owned<sys::cudnnTensorStruct, Status>,
    bias: Owned<sys::cudnnTensorStruct, Status>,
    operation: Owned<sys::cudnnConvolutionStruct, Status>,
    algorithm: Algorithm,
    /// Without ReLU and with it. `None` where the fused call is refused.
    activations: [Option<Owned<sys::cudnnActivationStruct, Status>>; 2],
}

pub struct Dnn {
    is_usable: bool,
    /// `None` for a shape that was refused.
    solutions: HashMap<(ConvolutionShape, Precision), Option<Solution>>,
    /// cuDNN takes long to start, so that waits for the first convolution.
    handle: Option<Owned<sys::cudnnContext, Status>>,
    /// When a failure was last logged.
    warned: Option<Instant>,
}

impl Dnn {
    pub fn new(is_open: bool) -> Self {
        Self { is_usable: is_open, solutions: HashMap::new(), handle: None, warned: None }
    }

    /// Enqueues what cuDNN takes, and gives the commands that are left. `stream` is the same every time, and outlives
    /// this. `workspace` has the same size every time.
    ///
    /// It fails only in a capture. There a status may mean just that the capture is broken, and a graph would keep the
    /// slower kernels for good.
    pub fn convolve<'a>(
        &mut self,
        stream: &Stream,
        convolution: &'a Convolution,
        precision: Precision,
        workspace: &DeviceMemory,
    ) -> millrace_ir::Result<&'a [Command]> {
        let Convolution { shape, input, weights, result, instead, .. } = convolution;
        if !self.is_usable || !(input | weights | result).is_multiple_of(ALIGNMENT) {
            return Ok(instead);
        }
        let message = "using Millrace's convolution in place of cuDNN's";
        match self.try_convolve(stream, convolution, precision, workspace) {
            Ok(left) => return Ok(left),
            Err(failure) if stream.is_capturing() => return Err(Error::internal(failure.to_string())),
            Err(Failure::Refused(reason)) => {
                tracing::info!(?shape, reason, "{message}");
                self.is_usable = self.handle.is_some();
                self.solutions.insert((shape.clone(), precision), None);
            }
            Err(Failure::Failed(_)) if self.has_just_warned() => {}
            Err(Failure::Failed(reason)) => {
                tracing::warn!(?shape, reason, "{message}, for now");
                self.warned = Some(Instant::now());
            }
        }
        Ok(instead)
    }

    fn has_just_warned(&self) -> bool {
        self.warned.is_some_and(|warned| warned.elapsed() < RETRY_DELAY)
    }

    fn try_convolve<'a>(
        &mut self,
        stream: &Stream,
        convolution: &'a Convolution,
        precision: Precision,
        workspace: &DeviceMemory,
    ) -> Result<&'a [Command], Failure> {
        let handle = self.handle(stream)?;
        if self.solutions.len() >= CACHED_SHAPES && !stream.is_capturing() {
            self.solutions.clear();
        }
        let known = match self.solutions.entry((convolution.shape.clone(), precision)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(Some(solve(handle, &convolution.shape, precision, workspace.len)?)),
        };
        let Some(solution) = known else { return Ok(&convolution.instead) };
        if let Some(fusion) = convolution.fusion.filter(|fusion| may_fuse(convolution, fusion, precision))
            && let Some(activation) = &solution.activations[usize::from(fusion.relu)]
        {
            match solution.run_fused(handle, convolution, (fusion, activation.raw()), workspace) {
                Ok(()) => return Ok(&[]),
                Err(failure) if stream.is_capturing() => return Err(failure),
                Err(failure) => {
                    // If the plain call works, the fault was the fusion's, and it would break every capture.
                    solution.run(handle, convolution, workspace)?;
                    tracing::info!(shape = ?convolution.shape, reason = %failure, "convolving without fusing");
                    solution.activations[usize::from(fusion.relu)] = None;
                    return Ok(&convolution.then);
                }
            }
        }
        solution.run(handle, convolution, workspace).map(|()| &convolution.then[..])
    }

    fn handle(&mut self, stream: &Stream) -> Result<sys::cudnnHandle_t, Failure> {
        if let Some(handle) = &self.handle {
            return Ok(handle.raw());
        }
        if stream.is_capturing() || self.has_just_warned() {
            return Err(Failure::Failed("cuDNN has not started".into()));
        }
        // SAFETY: the handle is paired with its destructor, and the stream is alive.
        unsafe {
            let handle = Owned::new(|raw| check("cudnnCreate", sys::cudnnCreate(raw)), sys::cudnnDestroy)?;
            check("cudnnSetStream", sys::cudnnSetStream(handle.raw(), stream.raw().cast()))?;
            Ok(self.handle.insert(handle).raw())
        }
    }
}

/// The fused call's ReLU need not keep NaN, and its residual may not be its input.
fn may_fuse(convolution: &Convolution, fusion: &Fusion, precision: Precision) -> bool {
    let is_aligned = (fusion.bias | fusion.residual.unwrap_or(0)).is_multiple_of(ALIGNMENT);
    is_aligned && fusion.residual != Some(convolution.input) && !(fusion.relu && precision == Precision::Exact)
}

impl Solution {
    fn run(&self, handle: sys::cudnnHandle_t, work: &Convolution, workspace: &DeviceMemory) -> Result<(), Failure> {
        // SAFETY: the descriptors are alive, the scales are FP32 for all types and are read before the call returns,
        // and all other pointers are to device memory.
        let status = unsafe {
            sys::cudnnConvolutionForward(
                handle,
                from_ref(&1f32).cast(),
                self.input.raw(),
                work.input as _,
                self.weights.raw(),
                work.weights as _,
                self.operation.raw(),
                self.algorithm,
                workspace.address as _,
                workspace.len,
                from_ref(&0f32).cast(),
                self.result.raw(),
                work.result as _,
            )
        };
        check("cudnnConvolutionForward", status)
    }

    fn run_fused(
        &self,
        handle: sys::cudnnHandle_t,
        work: &Convolution,
        (fusion, activation): (Fusion, sys::cudnnActivationDescriptor_t),
        workspace: &DeviceMemory,
    ) -> Result<(), Failure> {
        // It needs some tensor here, but does not read one whose scale is zero.
        let (scale, residual) = fusion.residual.map_or((0f32, work.result), |residual| (1.0, residual));
        // SAFETY: as in `run`.
        let status = unsafe {
            sys::cudnnConvolutionBiasActivationForward(
                handle,
                from_ref(&1f32).cast(),
                self.input.raw(),
                work.input as _,
                self.weights.raw(),
                work.weights as _,
                self.operation.raw(),
                self.algorithm,
                workspace.address as _,
                workspace.len,
                from_ref(&scale).cast(),
                self.result.raw(),
                residual as _,
                self.bias.raw(),
                fusion.bias as _,
                activation,
                self.result.raw(),
                work.result as _,
            )
        };
        check("cudnnConvolutionBiasActivationForward", status)
    }
}

fn solve(
    handle: sys::cudnnHandle_t,
    shape: &ConvolutionShape,
    precision: Precision,
    workspace: usize,
) -> Result<Solution, Failure> {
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
    let mut failure = Failure::Refused("no algorithm fits".into());
    let fits = |algorithm: &Algorithm| {
        let mut bytes = 0;
        // SAFETY: the descriptors are alive.
        let status = unsafe {
            sys::cudnnGetConvolutionForwardWorkspaceSize(
                handle, input, weights, operation, result, *algorithm, &mut bytes,
            )
        };
        if let Err(failed @ Failure::Failed(_)) = check("cudnnGetConvolutionForwardWorkspaceSize", status) {
            failure = failed;
        }
        status == Status::CUDNN_STATUS_SUCCESS && bytes <= workspace
    };
    let usable = ranked.iter().take(found as usize).filter(|it| it.status == Status::CUDNN_STATUS_SUCCESS);
    let best = usable.map(|it| it.algo).filter(sums_each_window).find(fits);
    solution.algorithm = best.ok_or(failure)?;
    // Only this algorithm can leave the activation out.
    if solution.algorithm == Algorithm::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM {
        solution.activations[0] = Some(activation(sys::cudnnActivationMode_t::CUDNN_ACTIVATION_IDENTITY)?);
    }
    solution.activations[1] = Some(activation(sys::cudnnActivationMode_t::CUDNN_ACTIVATION_RELU)?);
    Ok(solution)
}

fn activation(mode: sys::cudnnActivationMode_t) -> Result<Owned<sys::cudnnActivationStruct, Status>, Failure> {
    // The fused call takes no other.
    let nan = sys::cudnnNanPropagation_t::CUDNN_NOT_PROPAGATE_NAN;
    // SAFETY: the descriptor is paired with its destructor, and is alive when it is set.
    unsafe {
        let create = |raw: &mut _| check("cudnnCreateActivationDescriptor", sys::cudnnCreateActivationDescriptor(raw));
        let activation = Owned::new(create, sys::cudnnDestroyActivationDescriptor)?;
        let status = sys::cudnnSetActivationDescriptor(activation.raw(), mode, nan, 0.0);
        check("cudnnSetActivationDescriptor", status).map(|()| activation)
    }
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

fn describe(shape: &ConvolutionShape, precision: Precision) -> Result<Solution, Failure> {
    let format = if shape.channels_last { Format::CUDNN_TENSOR_NHWC } else { Format::CUDNN_TENSOR_NCHW };
    let (data, math) = match (shape.dtype, precision) {
        (DType::BF16, _) => (DataType::CUDNN_DATA_BFLOAT16, Math::CUDNN_TENSOR_OP_MATH),
        (DType::F16, _) => (DataType::CUDNN_DATA_HALF, Math::CUDNN_TENSOR_OP_MATH),
        (_, Precision::Exact | Precision::Narrowed) => (DataType::CUDNN_DATA_FLOAT, Math::CUDNN_FMA_MATH),
        // cuDNN's default allows TF32.
        (_, Precision::Tf32) => (DataType::CUDNN_DATA_FLOAT, Math::CUDNN_DEFAULT_MATH),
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
        let (input, result, bias) = (tensor(shape.input)?, tensor(shape.result)?, tensor([1, k, 1, 1])?);
        Ok(Solution { input, weights, result, bias, operation, algorithm, activations: [None, None] })
    }
}

fn check(call: &str, status: Status) -> Result<(), Failure> {
    let reason = || format!("{call} gave status {}", status as u32);
    match status as u32 {
        0 => Ok(()),
        // `CUDNN_STATUS_NOT_SUPPORTED`, and its finer causes.
        3000..4000 => Err(Failure::Refused(reason())),
        _ => Err(Failure::Failed(reason())),
    }
}
