//! Products on cuBLASLt, with descriptors and algorithms chosen once for each shape.
//!
//! cuBLASLt is column-major. A row-major matrix read that way is its transpose, so it is asked for `bᵀ · aᵀ`.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::from_ref;

use cudarc::cublaslt::sys::{
    self, cublasComputeType_t as Compute, cublasLtEpilogue_t as Epilogue,
    cublasLtMatmulDescAttributes_t as OperationAttribute, cublasLtMatmulPreferenceAttributes_t as Preference,
    cublasLtMatrixLayoutAttribute_t as LayoutAttribute, cublasStatus_t as Status, cudaDataType_t as DataType,
};
use millrace_ir::{DType, Error, Result};

use super::Precision;
use super::foreign::Owned;
use super::memory::DeviceMemory;
use super::stream::Stream;
use crate::command::{Activation, Address, Factor, Matrix, Multiplication, ProductFusion};

const CACHED_SHAPES: usize = 2048;

/// `cublasOperation_t`, which cudarc has only in its cuBLAS module.
const AS_STORED: i32 = 0;
const TRANSPOSED: i32 = 1;

type Layout = Owned<sys::cublasLtMatrixLayoutOpaque_t, Status>;

/// All that decides the descriptors and the algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Problem {
    precision: Precision,
    batch: usize,
    /// In cuBLASLt's order: `b`, `a`, and the result.
    matrices: [Stored; 3],
    has_bias: bool,
    has_addend: bool,
    activation: Option<Activation>,
}

/// A column-major matrix as it lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Stored {
    dtype: DType,
    rows: usize,
    columns: usize,
    /// Elements from one column to the next.
    stride: usize,
    transposed: bool,
    batch_stride: usize,
    alignment: u32,
}

impl Problem {
    fn of(multiplication: &Multiplication, fusion: ProductFusion, precision: Precision) -> Self {
        let &Multiplication { dtype, result_dtype, rows, columns, depth, batch, a, b, result, result_stride, .. } =
            multiplication;
        let ProductFusion { addend, bias, activation } = fusion;
        let stored = |matrix: Matrix, dtype: DType, height, width| {
            let batch_stride = if batch > 1 { matrix.batch_stride } else { 0 };
            let (rows, columns) = if matrix.transposed { (height, width) } else { (width, height) };
            let alignment = 1 << (matrix.address | (batch_stride * dtype.size()) as Address | 256).trailing_zeros();
            Stored { dtype, rows, columns, stride: rows, transposed: matrix.transposed, batch_stride, alignment }
        };
        // The epilogue reads the addend and the bias as widely as it writes the result.
        let address = result | addend.map_or(0, |(_, address)| address) | bias.unwrap_or(0);
        let result = Matrix { address, transposed: false, batch_stride: rows * result_stride };
        let result = Stored { stride: result_stride, ..stored(result, result_dtype, rows, columns) };
        let matrices = [stored(b, dtype, depth, columns), stored(a, dtype, rows, depth), result];
        Self { precision, batch, matrices, has_bias: bias.is_some(), has_addend: addend.is_some(), activation }
    }

    fn compute(&self) -> Compute {
        match (self.matrices[0].dtype, self.precision) {
            (DType::F16 | DType::BF16, _) | (_, Precision::Exact | Precision::Narrowed) => Compute::CUBLAS_COMPUTE_32F,
            (_, Precision::Tf32) => Compute::CUBLAS_COMPUTE_32F_FAST_TF32,
        }
    }

    /// It is applied to the sum of the product and the addend.
    fn epilogue(&self) -> Epilogue {
        match (self.activation, self.has_bias) {
            (None, false) => Epilogue::CUBLASLT_EPILOGUE_DEFAULT,
            (None, true) => Epilogue::CUBLASLT_EPILOGUE_BIAS,
            (Some(Activation::Relu), false) => Epilogue::CUBLASLT_EPILOGUE_RELU,
            (Some(Activation::Relu), true) => Epilogue::CUBLASLT_EPILOGUE_RELU_BIAS,
            (Some(Activation::Gelu), false) => Epilogue::CUBLASLT_EPILOGUE_GELU,
            (Some(Activation::Gelu), true) => Epilogue::CUBLASLT_EPILOGUE_GELU_BIAS,
        }
    }
}

struct Solution {
    operation: Owned<sys::cublasLtMatmulDescOpaque_t, Status>,
    layouts: [Layout; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

pub struct Blas {
    /// `None` for what the library has refused.
    solutions: HashMap<Problem, Option<Solution>>,
    handle: Owned<sys::cublasLtContext, Status>,
}

impl Blas {
    /// The library must be open, and a context bound.
    pub fn new() -> Result<Self> {
        // SAFETY: the two calls are a pair.
        let handle =
            unsafe { Owned::new(|raw| check("cublasLtCreate", sys::cublasLtCreate(raw)), sys::cublasLtDestroy) };
        Ok(Self { solutions: HashMap::new(), handle: handle? })
    }

    /// Whether the library has taken the work. `workspace` has the same size every time.
    pub fn multiply(
        &mut self,
        stream: &Stream,
        product: &Multiplication,
        fusion: ProductFusion,
        precision: Precision,
        workspace: &DeviceMemory,
    ) -> Result<bool> {
        let problem = Problem::of(product, fusion, precision);
        if !self.solutions.contains_key(&problem) {
            if self.solutions.len() >= CACHED_SHAPES {
                self.solutions.clear();
            }
            self.solutions.insert(problem, solve(self.handle.raw(), &problem, fusion.bias, workspace.len)?);
        }
        let Some(Solution { operation, layouts: [b, a, result], algorithm }) = &self.solutions[&problem] else {
            return Ok(false);
        };
        set_bias(operation.raw(), fusion.bias)?;
        let (Factor(beta), addend) = fusion.addend.unwrap_or((Factor(0.0), product.result));
        // SAFETY: the descriptors are alive, the scales are the FP32 that they declare and are read before the call
        // returns, and all other pointers are to device memory.
        let status = unsafe {
            sys::cublasLtMatmul(
                self.handle.raw(),
                operation.raw(),
                from_ref(&product.alpha.0).cast(),
                product.b.address as _,
                b.raw(),
                product.a.address as _,
                a.raw(),
                from_ref(&beta).cast(),
                addend as _,
                result.raw(),
                product.result as _,
                result.raw(),
                algorithm,
                workspace.address as _,
                workspace.len,
                stream.raw().cast(),
            )
        };
        let is_taken = accepts("cublasLtMatmul", status, &problem)?;
        if !is_taken {
            self.solutions.insert(problem, None);
        }
        Ok(is_taken)
    }
}

/// `false` for a refusal, which enqueues nothing. The library gives any of these for a problem that it has no kernel for.
fn accepts(call: &str, status: Status, problem: &Problem) -> Result<bool> {
    use Status::{CUBLAS_STATUS_ARCH_MISMATCH, CUBLAS_STATUS_INVALID_VALUE, CUBLAS_STATUS_NOT_SUPPORTED};
    if matches!(status, CUBLAS_STATUS_NOT_SUPPORTED | CUBLAS_STATUS_ARCH_MISMATCH | CUBLAS_STATUS_INVALID_VALUE) {
        tracing::info!(call, status = status as u32, ?problem, "cuBLASLt refused a product, so it is done another way");
        return Ok(false);
    }
    check(call, status).map(|()| true)
}

fn solve(
    handle: sys::cublasLtHandle_t,
    problem: &Problem,
    bias: Option<Address>,
    workspace: usize,
) -> Result<Option<Solution>> {
    let (compute, [b, a, result]) = (problem.compute(), problem.matrices);
    // The library's kernels count in 32 bits.
    let sizes = problem.matrices.iter().flat_map(|matrix| [matrix.stride, matrix.columns, problem.batch]);
    if sizes.max() > Some(i32::MAX as usize) {
        return Ok(None);
    }
    let layout = |matrix| layout(matrix, problem.batch as i32);
    let layouts = [layout(b)?, layout(a)?, layout(result)?];
    // SAFETY: each object is paired with its destructor, each attribute has the type that cublasLt.h gives it, and
    // zeros are a valid heuristic result.
    unsafe {
        let create = |raw: &mut _| {
            check("cublasLtMatmulDescCreate", sys::cublasLtMatmulDescCreate(raw, compute, DataType::CUDA_R_32F))
        };
        let operation = Owned::new(create, sys::cublasLtMatmulDescDestroy)?;
        let describe = |name, value: i32| set(sys::cublasLtMatmulDescSetAttribute, operation.raw(), name, value);
        describe(OperationAttribute::CUBLASLT_MATMUL_DESC_TRANSA, if b.transposed { TRANSPOSED } else { AS_STORED })?;
        describe(OperationAttribute::CUBLASLT_MATMUL_DESC_TRANSB, if a.transposed { TRANSPOSED } else { AS_STORED })?;
        describe(OperationAttribute::CUBLASLT_MATMUL_DESC_EPILOGUE, problem.epilogue() as i32)?;
        set_bias(operation.raw(), bias)?;

        let create = |raw: &mut _| check("cublasLtMatmulPreferenceCreate", sys::cublasLtMatmulPreferenceCreate(raw));
        let preference = Owned::new(create, sys::cublasLtMatmulPreferenceDestroy)?;
        let most = Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
        set(sys::cublasLtMatmulPreferenceSetAttribute, preference.raw(), most, workspace as u64)?;
        // The other schemes would add partial sums in 16 bits.
        let in_fp32 = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        for (name, value) in [
            (Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, in_fp32),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, b.alignment),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, a.alignment),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, result.alignment),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, result.alignment),
        ] {
            set(sys::cublasLtMatmulPreferenceSetAttribute, preference.raw(), name, value)?;
        }

        let (mut best, mut found) = (std::mem::zeroed::<sys::cublasLtMatmulHeuristicResult_t>(), 0);
        let [b, a, result] = layouts.each_ref().map(Owned::raw);
        let status = sys::cublasLtMatmulAlgoGetHeuristic(
            handle,
            operation.raw(),
            b,
            a,
            result,
            result,
            preference.raw(),
            1,
            &mut best,
            &mut found,
        );
        let none = status == Status::CUBLAS_STATUS_SUCCESS && found == 0;
        let status = if none { Status::CUBLAS_STATUS_NOT_SUPPORTED } else { status };
        let is_solved = accepts("cublasLtMatmulAlgoGetHeuristic", status, problem)?;
        Ok(is_solved.then_some(Solution { operation, layouts, algorithm: best.algo }))
    }
}

fn layout(matrix: Stored, batch: i32) -> Result<Layout> {
    let Stored { dtype, rows, columns, stride, batch_stride, .. } = matrix;
    let data = match dtype {
        DType::F16 => DataType::CUDA_R_16F,
        DType::BF16 => DataType::CUDA_R_16BF,
        _ => DataType::CUDA_R_32F,
    };
    // SAFETY: the object is paired with its destructor, and each attribute has the type that cublasLt.h gives it.
    unsafe {
        let create = |raw: &mut _| {
            let status = sys::cublasLtMatrixLayoutCreate(raw, data, rows as u64, columns as u64, stride as i64);
            check("cublasLtMatrixLayoutCreate", status)
        };
        let layout = Owned::new(create, sys::cublasLtMatrixLayoutDestroy)?;
        if batch > 1 {
            let (setter, raw) = (sys::cublasLtMatrixLayoutSetAttribute, layout.raw());
            set(setter, raw, LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch)?;
            set(setter, raw, LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch_stride as i64)?;
        }
        Ok(layout)
    }
}

fn set_bias(operation: sys::cublasLtMatmulDesc_t, bias: Option<Address>) -> Result<()> {
    let name = OperationAttribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER;
    // SAFETY: callers pass a live descriptor, and this attribute is a device pointer.
    bias.map_or(Ok(()), |bias| unsafe { set(sys::cublasLtMatmulDescSetAttribute, operation, name, bias) })
}

/// # Safety
/// The object must be alive, and `Value` the attribute's type.
unsafe fn set<Object, Name, Value>(
    setter: unsafe fn(Object, Name, *const c_void, usize) -> Status,
    object: Object,
    name: Name,
    value: Value,
) -> Result<()> {
    // SAFETY: the value is copied before the call returns.
    check("setting a cuBLASLt attribute", unsafe { setter(object, name, from_ref(&value).cast(), size_of::<Value>()) })
}

fn check(call: &str, status: Status) -> Result<()> {
    match status {
        Status::CUBLAS_STATUS_SUCCESS => Ok(()),
        Status::CUBLAS_STATUS_ALLOC_FAILED => Err(Error::too_large(format!("the GPU is out of memory in {call}"))),
        _ => Err(Error::internal(format!("{call} gave status {}", status as u32))),
    }
}
