//! Products on cuBLASLt, with descriptors and algorithms chosen once for each shape.
//!
//! cuBLASLt is column-major. A row-major matrix read that way is its transpose, so it is asked for `bᵀ · aᵀ`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::ptr::from_ref;

use cudarc::cublaslt::sys::{
    self, cublasComputeType_t as Compute, cublasLtMatmulDescAttributes_t as OperationAttribute,
    cublasLtMatmulPreferenceAttributes_t as Preference, cublasLtMatrixLayoutAttribute_t as LayoutAttribute,
    cublasStatus_t as Status, cudaDataType_t as DataType,
};
use millrace_ir::{DType, Error, Result};

use super::Precision;
use super::foreign::Owned;
use super::memory::DeviceMemory;
use super::stream::Stream;
use crate::command::{Address, Factor, Matrix, Product};

const CACHED_SHAPES: usize = 2048;

/// `cublasOperation_t`, which cudarc has only in its cuBLAS module.
const AS_STORED: i32 = 0;
const TRANSPOSED: i32 = 1;

type Layout = Owned<sys::cublasLtMatrixLayoutOpaque_t, Status>;

/// All that decides the descriptors and the algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Problem {
    dtype: DType,
    precision: Precision,
    batch: usize,
    /// In cuBLASLt's order: `b`, `a`, and the result.
    matrices: [Stored; 3],
    has_bias: bool,
}

/// A column-major matrix as it lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Stored {
    rows: usize,
    columns: usize,
    transposed: bool,
    batch_stride: usize,
    alignment: u32,
}

impl Problem {
    fn of(product: &Product, precision: Precision) -> Self {
        let &Product { dtype, rows, columns, depth, batch, a, b, result, addend, bias, .. } = product;
        let stored = |matrix: Matrix, height, width| {
            let batch_stride = if batch > 1 { matrix.batch_stride } else { 0 };
            let (rows, columns) = if matrix.transposed { (height, width) } else { (width, height) };
            let alignment = 1 << (matrix.address | (batch_stride * dtype.size()) as Address | 256).trailing_zeros();
            Stored { rows, columns, transposed: matrix.transposed, batch_stride, alignment }
        };
        // The epilogue reads the addend and the bias as widely as it writes the result.
        let address = result | addend.map_or(0, |(_, address)| address) | bias.unwrap_or(0);
        let result = Matrix { address, transposed: false, batch_stride: rows * columns };
        let matrices = [stored(b, depth, columns), stored(a, rows, depth), stored(result, rows, columns)];
        Self { dtype, precision, batch, matrices, has_bias: bias.is_some() }
    }

    fn types(&self) -> (DataType, Compute) {
        match (self.dtype, self.precision) {
            (DType::F16, _) => (DataType::CUDA_R_16F, Compute::CUBLAS_COMPUTE_32F),
            (_, Precision::Exact) => (DataType::CUDA_R_32F, Compute::CUBLAS_COMPUTE_32F),
            (_, Precision::Tf32) => (DataType::CUDA_R_32F, Compute::CUBLAS_COMPUTE_32F_FAST_TF32),
            (_, Precision::Fp16) => (DataType::CUDA_R_32F, Compute::CUBLAS_COMPUTE_32F_FAST_16F),
        }
    }
}

struct Solution {
    operation: Owned<sys::cublasLtMatmulDescOpaque_t, Status>,
    layouts: [Layout; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

pub struct Blas {
    solutions: HashMap<Problem, Solution>,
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

    /// `workspace` has the same size every time.
    pub fn multiply(
        &mut self,
        stream: &Stream,
        product: &Product,
        precision: Precision,
        workspace: &DeviceMemory,
    ) -> Result<()> {
        if self.solutions.len() >= CACHED_SHAPES {
            self.solutions.clear();
        }
        let Solution { operation, layouts: [b, a, result], algorithm } =
            match self.solutions.entry(Problem::of(product, precision)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let solution = solve(self.handle.raw(), new.key(), product.bias, workspace.len)?;
                    new.insert(solution)
                }
            };
        set_bias(operation.raw(), product.bias)?;
        let (Factor(beta), addend) = product.addend.unwrap_or((Factor(0.0), product.result));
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
        check("cublasLtMatmul", status)
    }
}

fn solve(
    handle: sys::cublasLtHandle_t,
    problem: &Problem,
    bias: Option<Address>,
    workspace: usize,
) -> Result<Solution> {
    let (data, compute) = problem.types();
    let [b, a, result] = problem.matrices;
    let layout = |matrix| layout(matrix, data, problem.batch);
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
        if problem.has_bias {
            let epilogue = sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS as i32;
            describe(OperationAttribute::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue)?;
        }
        set_bias(operation.raw(), bias)?;

        let create = |raw: &mut _| check("cublasLtMatmulPreferenceCreate", sys::cublasLtMatmulPreferenceCreate(raw));
        let preference = Owned::new(create, sys::cublasLtMatmulPreferenceDestroy)?;
        let most = Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
        set(sys::cublasLtMatmulPreferenceSetAttribute, preference.raw(), most, workspace as u64)?;
        // The other schemes would add partial sums in FP16.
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
        check("cublasLtMatmulAlgoGetHeuristic", if none { Status::CUBLAS_STATUS_NOT_SUPPORTED } else { status })?;
        Ok(Solution { operation, layouts, algorithm: best.algo })
    }
}

fn layout(matrix: Stored, data: DataType, batch: usize) -> Result<Layout> {
    let Stored { rows, columns, batch_stride, .. } = matrix;
    let batch = i32::try_from(batch).map_err(|_| Error::too_large("a product has too many matrices for cuBLASLt"))?;
    // SAFETY: the object is paired with its destructor, and each attribute has the type that cublasLt.h gives it.
    unsafe {
        let create = |raw: &mut _| {
            let status = sys::cublasLtMatrixLayoutCreate(raw, data, rows as u64, columns as u64, rows as i64);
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
        Status::CUBLAS_STATUS_NOT_SUPPORTED => {
            Err(Error::unsupported("cuBLASLt has no algorithm for this product; cpu_ops can keep it on the CPU"))
        }
        _ => Err(Error::internal(format!("{call} gave status {}", status as u32))),
    }
}
