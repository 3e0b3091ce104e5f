//! The contract that every operator keeps.

use millrace_ir::{
    DType, Dim, Error, Fact, MAX_RANK, Result, Shape, Tensor, View, element_count, ensure, known_sizes, shape_of,
    show_shape,
};

use crate::composite::Expansion;
use crate::{Facts, Inputs, NoBlocks, Operand, Output, Types};

/// Why inference gave no shapes.
#[derive(Debug)]
pub enum Stop {
    /// Not even the ranks follow from what is known so far.
    Unknown,
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub type Inferred<T> = Result<T, Stop>;

/// What the compiler and runtime may assume of an operator beyond its results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Compute,
    /// Each element of the one result depends only on the same element of the broadcast operands.
    Pointwise,
    /// The one result has the first operand's elements in their order, so it can share their memory.
    View,
    /// Reads its operands' shapes and never their data.
    Measure,
    /// Gives other results each time, so it is never folded or merged with a twin.
    Random,
    /// Other ranks wait for it, so it is never folded or merged with a twin, and runs even if its results are empty.
    Collective,
    /// Reads and writes a resident value, so it is never folded, merged with a twin or pruned.
    Stateful,
}

impl Role {
    /// Whether the operands alone decide the results.
    pub fn is_pure(self) -> bool {
        !matches!(self, Self::Random | Self::Collective | Self::Stateful)
    }
}

/// `types`, `shapes` and `eval` are called in that order, each only if the one before succeeded on the same operands.
/// None may panic, whatever the operands and attributes are.
pub trait Operator: Send + Sync {
    /// Checks the operands' types and presence, and gives the type of every result that the operator can have.
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>>;

    /// Gives the results' shapes. Every operand's rank is known.
    ///
    /// The compiler calls this with symbolic sizes: refuse only what is certainly wrong, and claim only what holds
    /// whenever the node succeeds. The runtime calls it again with known sizes, and then it must refuse every
    /// mismatch, since kernels trust it. A size that only evaluation can find is [`Dim::Unknown`].
    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>>;

    /// Writes every element of each result that the node has; their memory is dirty.
    ///
    /// Not called if every result is known to be empty. This is the oracle for tuned kernels, and also runs the
    /// operators that have none, so it is simple and not slow.
    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()>;

    /// How many leading axes are independent rows, given which operands are constant.
    ///
    /// With a result of `k`, the first `k` axes of all results and all operands that are not constant may be replaced
    /// by `[rows, 1, ..]`, and each row's bits must come out the same. The caller lowers `k` until those axes are
    /// equal on all of them. At least one operand is not constant, though that need not be the first. An operator that
    /// can fail because of its data must say 0, so that it fails only one request.
    fn row_axes(&self, _operands: &Facts<'_>) -> usize {
        0
    }

    /// Whether all results have one shape, so that a size that inference cannot find is still known to be the same in each.
    fn has_alike_results(&self) -> bool {
        false
    }

    fn role(&self) -> Role {
        Role::Compute
    }

    /// The graph of other operators that this one stands for, if it is composite and enough is known to draw it.
    /// FP16 and BF16 are computed in FP32 unless the target `keeps_halves`.
    fn expand(&self, _operands: &Facts<'_>, _keeps_halves: bool) -> Option<Expansion> {
        None
    }

    /// For profiles: 2 for each multiply-add in the operator's definition, however few a kernel needs.
    /// Only the operands' shapes may be read, and `result` is the first result's. 0 means that they are not counted.
    fn operations(&self, _operands: &Inputs<'_>, _result: &[usize]) -> u64 {
        0
    }
}

/// An operator for one node, with the checks that all operators share.
pub struct Instance {
    operator: Box<dyn Operator>,
    results: usize,
    is_joint: bool,
}

impl Instance {
    pub(crate) fn new(operator: Box<dyn Operator>, results: usize, is_joint: bool) -> Self {
        Self { operator, results, is_joint }
    }

    pub fn role(&self) -> Role {
        if self.is_joint { Role::Collective } else { self.operator.role() }
    }

    /// Constants have no rows of any request, so a step that reads nothing else is never merged.
    pub fn row_axes(&self, operands: &Facts<'_>) -> usize {
        if operands.constant_from(0) { 0 } else { self.operator.row_axes(operands) }
    }

    pub fn has_alike_results(&self) -> bool {
        self.operator.has_alike_results()
    }

    pub fn expand(&self, operands: &Facts<'_>, keeps_halves: bool) -> Option<Expansion> {
        self.operator.expand(operands, keeps_halves)
    }

    pub fn operations(&self, operands: &Inputs<'_>, result: &[usize]) -> u64 {
        self.operator.operations(operands, result)
    }

    pub fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let mut types = self.operator.types(operands)?;
        ensure!(self.results <= types.len(), "has {} outputs, but the operator gives {}", self.results, types.len());
        types.truncate(self.results);
        Ok(types)
    }

    /// The results' shapes, or `None` if their ranks cannot be known yet.
    pub fn shapes(&self, operands: &Facts<'_>) -> Result<Option<Vec<Shape>>> {
        let mut shapes = match self.operator.shapes(operands) {
            Ok(shapes) => shapes,
            Err(Stop::Unknown) => return Ok(None),
            Err(Stop::Failed(error)) => return Err(error),
        };
        shapes.truncate(self.results);
        for shape in &shapes {
            ensure!(shape.len() <= MAX_RANK, "a result would have {} axes, and the limit is {MAX_RANK}", shape.len());
            let negative = |dim: &Dim| dim.known().is_some_and(|size| size < 0);
            ensure!(!shape.iter().any(negative), "a result would have the shape {}", show_shape(shape));
        }
        Ok(Some(shapes))
    }

    /// The results' sizes for real operands. `None` for a result that only evaluation can size.
    pub fn sizes(&self, operands: &[Option<View<'_>>]) -> Result<Vec<Option<Vec<usize>>>> {
        let shapes: Vec<_> = operands.iter().map(|view| view.map(|view| shape_of(view.shape))).collect();
        let known = operands.iter().zip(&shapes).map(|(view, shape)| Some(Operand::of((*view)?, shape.as_ref()?)));
        let Some(shapes) = self.shapes(&Facts::new(&known.collect::<Vec<_>>()))? else {
            return Ok(vec![None; self.results]);
        };
        let checked = |sizes: Vec<usize>| element_count(&sizes).map(|_| sizes);
        shapes.iter().map(|shape| known_sizes(shape).map(checked).transpose()).collect()
    }

    /// Evaluates into outputs that carry the types and sizes that inference gave.
    pub fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let is_idle = results.iter().all(Output::is_known_empty) && self.role() != Role::Collective;
        if is_idle { Ok(()) } else { self.operator.eval(operands, results) }
    }

    /// Checks, infers and evaluates. A result above `limit` bytes is an error.
    pub fn evaluate(&self, operands: &[Option<View<'_>>], limit: usize) -> Result<Vec<Tensor>> {
        self.evaluate_within(&Inputs::new(operands, &NoBlocks), limit)
    }

    /// [`Instance::evaluate`] on behalf of something that can stop it.
    pub fn evaluate_within(&self, inputs: &Inputs<'_>, limit: usize) -> Result<Vec<Tensor>> {
        let operands = inputs.all();
        let dtypes: Vec<_> = operands.iter().map(|view| view.map(|view| view.dtype)).collect();
        let types = self.types(&Types::new(&dtypes, &[] as &[Vec<Fact>]))?;
        let sized = types.into_iter().zip(self.sizes(operands)?);
        let mut results: Vec<_> = sized.map(|(dtype, sizes)| Output::on_heap(dtype, sizes, limit)).collect();
        self.eval(inputs, &mut results)?;
        results.into_iter().map(Output::into_tensor).collect()
    }
}
