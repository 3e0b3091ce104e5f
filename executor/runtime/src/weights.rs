//! The large constants of a plan, laid out in one piece of memory as its kernels read them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use millrace_ir::heap::{self, Collect};
use millrace_ir::{
    ALIGNMENT, ConstId, Constant, DType, Data, Device, Error, Op, Plan, Program, Result, Source, Tensor, View,
};

use crate::{Packing, casting};

/// What GPU libraries ask of their fastest operands.
pub(crate) const DEVICE_ALIGNMENT: usize = 256;

/// Takes the pages under some bytes of packed weights out of the process. They come back from a file when they are read.
pub type Unload<'a> = dyn Fn(Range<usize>) + Send + Sync + 'a;

#[derive(Clone)]
struct Section {
    constant: ConstId,
    /// `None` keeps the constant's own layout.
    packing: Option<Arc<dyn Packing>>,
    bytes: Range<usize>,
    /// Which of the lenders' weights `bytes` is within, if not the plan's own.
    lender: Option<usize>,
}

impl Section {
    /// The same section, written from the constant's ingredient if its packing can do the recipe's last step.
    fn shortened(&self, plan: &Plan) -> Option<Self> {
        let Source::Derived { op, inputs, .. } = &plan.constants[self.constant.index()].source else { return None };
        let [Some(constant)] = inputs[..] else { return None };
        Some(Self { constant, packing: Some(self.packing.as_ref()?.absorb(op)?), ..self.clone() })
    }

    /// With `unload`, its pages are held only while they are written.
    fn write(&self, constant: View<'_>, weights: &mut [u8], unload: Option<&Unload<'_>>) {
        let mut fill = |bytes: Range<usize>, write: &dyn Fn(&mut [u8])| match unload {
            Some(unload) => heap::with_pages(bytes.len(), || {
                write(&mut weights[bytes.clone()]);
                unload(bytes.clone());
            }),
            None => write(&mut weights[bytes]),
        };
        if unload.is_none() {
            heap::add_pages(self.bytes.len());
        }
        match &self.packing {
            Some(packing) => fill(self.bytes.clone(), &|into| packing.pack(constant, into)),
            None => {
                let starts = self.bytes.clone().step_by(heap::MAPPED_BYTES);
                for (start, part) in starts.zip(heap::mapped_parts(constant.bytes())) {
                    fill(start..start + part.len(), &|into| into.copy_from_slice(part));
                }
            }
        }
    }
}

/// Each distinct constant is held once for each layout that something reads it in (E4).
pub(crate) struct WeightLayout {
    device: Device,
    digests: Vec<[u8; 32]>,
    sections: Vec<Section>,
    by_content: HashMap<([u8; 32], String), usize>,
    /// By constant, the section that holds it in its own layout.
    plain: Vec<Option<usize>>,
    len: usize,
}

impl WeightLayout {
    pub fn new(plan: &Plan, device: Device) -> Self {
        Self {
            device,
            digests: Constant::digests(&plan.constants),
            sections: Vec::new(),
            by_content: HashMap::new(),
            plain: heap::filled(None, plan.constants.len()),
            len: 0,
        }
    }

    pub fn add_plain(&mut self, plan: &Plan, id: ConstId) {
        let constant = &plan.constants[id.index()];
        // The host reads small constants from the plan itself.
        if constant.inline().is_none() || self.device != Device::Cpu {
            self.plain[id.index()] = Some(self.add(id, String::new(), constant.size_bytes(), None));
        }
    }

    /// Gives the section's number.
    pub fn add_packed(&mut self, id: ConstId, packing: Arc<dyn Packing>) -> usize {
        self.add(id, packing.layout(), packing.size_bytes(), Some(packing))
    }

    fn add(&mut self, constant: ConstId, layout: String, len: usize, packing: Option<Arc<dyn Packing>>) -> usize {
        // The tables may double.
        heap::reserve(256 * self.sections.len());
        *self.by_content.entry((self.digests[constant.index()], layout)).or_insert_with(|| {
            let bytes = append(&mut self.len, len, self.device);
            self.sections.push(Section { constant, packing, bytes, lender: None });
            self.sections.len() - 1
        })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn section_count(&self) -> usize {
        self.sections.len()
    }

    /// The sections that are not borrowed, in their order, each with its content.
    fn own(&self) -> Vec<(&([u8; 32], String), usize)> {
        let own = self.by_content.iter().filter(|(_, section)| self.sections[**section].lender.is_none());
        let mut own = own.map(|(content, &section)| (content, section)).collect_reserved();
        own.sort_unstable_by_key(|&(_, section)| section);
        own
    }

    pub fn key(&self) -> String {
        let mut key = blake3::Hasher::new();
        for ((digest, layout), section) in self.own() {
            let len = self.sections[section].bytes.len();
            key.update(digest).update(&len.to_le_bytes()).update(layout.as_bytes()).update(&[0]);
        }
        key.finalize().to_hex().to_string()
    }

    /// Gives up the sections that `other` holds too, to read them from it as lender number `lender`. It does so only if
    /// they come to `least` bytes.
    pub fn borrow(&mut self, other: &Self, lender: usize, least: usize) -> bool {
        let shared = |(content, section): (_, usize)| {
            let theirs = &other.sections[*other.by_content.get(content)?];
            let is_alike = theirs.lender.is_none() && theirs.bytes.len() == self.sections[section].bytes.len();
            is_alike.then(|| (section, theirs.bytes.clone()))
        };
        let shared: Vec<_> = self.own().into_iter().filter_map(shared).collect_reserved();
        if shared.iter().map(|(_, bytes)| bytes.len()).sum::<usize>() < least.max(1) {
            return false;
        }
        for (section, bytes) in shared {
            (self.sections[section].bytes, self.sections[section].lender) = (bytes, Some(lender));
        }
        self.len = 0;
        for section in self.sections.iter_mut().filter(|section| section.lender.is_none()) {
            section.bytes = append(&mut self.len, section.bytes.len(), self.device);
        }
        true
    }

    /// Follows the recipes, holding each constant only until its last use.
    pub fn pack(&self, plan: &Plan, program: &Program, into: &mut [u8], unload: Option<&Unload<'_>>) -> Result<()> {
        heap::reserve(256 * (plan.constants.len() + self.sections.len()));
        let mut sections = vec![Vec::new(); plan.constants.len()];
        for section in self.sections.iter().filter(|section| section.lender.is_none()) {
            if let (None, Some((constant, strips))) = (&section.packing, casting::strips(plan, section.constant)) {
                let mut end = section.bytes.start;
                for strip in strips {
                    let bytes = end..end + strip.size_bytes();
                    end = bytes.end;
                    heap::push(
                        &mut sections[constant.index()],
                        Section { constant, packing: Some(strip), bytes, lender: None },
                    );
                }
                continue;
            }
            let section = section.shortened(plan).unwrap_or_else(|| section.clone());
            sections[section.constant.index()].push(section);
        }
        let mut readers = vec![0usize; plan.constants.len()];
        for (index, constant) in plan.constants.iter().enumerate().rev() {
            if readers[index] > 0 || !sections[index].is_empty() {
                ingredients(constant).for_each(|input| readers[input] += 1);
            }
        }
        let mut held: Vec<Option<Tensor>> = vec![None; plan.constants.len()];
        let mut last = None;
        for (index, constant) in plan.constants.iter().enumerate() {
            // Literals come first, and an aligned copy of each would be the whole model, of which a rank keeps a part.
            let is_held = readers[index] > 0 && !matches!(constant.source, Source::Literal { .. });
            if !is_held && sections[index].is_empty() {
                continue;
            }
            // Where it can, a literal goes from file to file, with no aligned copy between.
            if let Some(literal) = in_place(constant, program)
                && sections[index].iter().all(|it| it.packing.as_ref().is_none_or(|packing| packing.reads_in_place()))
            {
                sections[index].iter().for_each(|section| section.write(literal, into, unload));
                continue;
            }
            let tensor = make(constant, plan, program, &held, &mut last)?;
            for input in ingredients(constant) {
                readers[input] -= 1;
                held[input].take_if(|_| readers[input] == 0);
            }
            sections[index].iter().for_each(|section| section.write(tensor.view(), into, unload));
            held[index] = is_held.then_some(tensor);
        }
        Ok(())
    }

    /// By constant, where it starts. One that is read only in a packed layout has no place.
    pub fn offsets(&self) -> Vec<Option<usize>> {
        self.plain.iter().map(|section| Some(self.sections[(*section)?].bytes.start)).collect()
    }

    /// By section, where it starts.
    pub fn starts(&self) -> Vec<usize> {
        self.sections.iter().map(|section| section.bytes.start).collect_reserved()
    }

    /// By section, its bytes.
    pub fn slices(&self, own: &Bytes, lent: &[Bytes]) -> Vec<Bytes> {
        let slice = |section: &Section| section.lender.map_or(own, |lender| &lent[lender]).slice(section.bytes.clone());
        self.sections.iter().map(slice).collect_reserved()
    }

    /// By constant, its tensor. One that is read only in a packed layout has none.
    pub fn tensors(&self, plan: &Plan, slices: &[Bytes]) -> Result<Vec<Option<Tensor>>> {
        let load = |(constant, section): (&Constant, &Option<usize>)| match section {
            None => Ok(constant.inline().cloned()),
            Some(section) => {
                let bytes = slices[*section].clone();
                Tensor::from_bytes(constant.dtype, constant.shape.clone(), bytes).map(Some)
            }
        };
        plan.constants.iter().zip(&self.plain).map(load).try_collect_reserved()
    }
}

/// Takes `len` more bytes after those that end at `end`.
fn append(end: &mut usize, len: usize, device: Device) -> Range<usize> {
    let start = end.next_multiple_of(if device == Device::Cpu { ALIGNMENT } else { DEVICE_ALIGNMENT });
    *end = start + len;
    start..*end
}

/// A literal where it lies in its program, at any alignment. Booleans have to be normalised, so they are copied.
fn in_place<'a>(constant: &'a Constant, program: &'a Program) -> Option<View<'a>> {
    let Source::Literal { index, .. } = constant.source else { return None };
    let (literal, dtype, shape) = (program.literals.get(index as usize)?, constant.dtype, &constant.shape[..]);
    let fits = (literal.dtype(), literal.shape()) == (dtype, shape) && dtype != DType::Bool;
    literal.bytes().filter(|_| fits).map(|bytes| View { dtype, shape, raw: Data::Bytes(bytes) })
}

fn ingredients(constant: &Constant) -> impl Iterator<Item = usize> {
    let inputs = if let Source::Derived { inputs, .. } = &constant.source { &inputs[..] } else { &[] };
    inputs.iter().flatten().map(|input| input.index())
}

/// An operator, its operands and all its results. Those are neighbours among the constants, and share one evaluation.
type Evaluation<'a> = (&'a Op, &'a [Option<ConstId>], Vec<Tensor>);

fn make<'a>(
    constant: &'a Constant,
    plan: &Plan,
    program: &Program,
    held: &[Option<Tensor>],
    last: &mut Option<Evaluation<'a>>,
) -> Result<Tensor> {
    let foreign = || Error::internal("the plan was compiled from another program");
    let tensor = match &constant.source {
        Source::Inline(tensor) => tensor.clone(),
        Source::Literal { index, .. } => program.literals.get(*index as usize).ok_or_else(foreign)?.to_tensor()?,
        Source::Derived { op, inputs, outputs, output } => {
            let (inputs, outputs) = (&inputs[..], *outputs as usize);
            let results = match last.take().filter(|last| (last.0, last.1, last.2.len()) == (op, inputs, outputs)) {
                Some((.., results)) => results,
                None => evaluate(op, inputs, outputs, plan, program, held)?,
            };
            let tensor = results[*output as usize].clone();
            *last = (outputs > 1).then_some((op, inputs, results));
            tensor
        }
    };
    if (tensor.dtype(), tensor.shape()) == (constant.dtype, &constant.shape[..]) { Ok(tensor) } else { Err(foreign()) }
}

fn evaluate(
    op: &Op,
    inputs: &[Option<ConstId>],
    outputs: usize,
    plan: &Plan,
    program: &Program,
    held: &[Option<Tensor>],
) -> Result<Vec<Tensor>> {
    let ingredient = |id: ConstId| {
        held[id.index()].clone().map_or_else(|| make(&plan.constants[id.index()], plan, program, held, &mut None), Ok)
    };
    let tensors = inputs.iter().map(|input| input.map(ingredient).transpose()).collect::<Result<Vec<_>>>()?;
    let operands: Vec<_> = tensors.iter().map(|tensor| tensor.as_ref().map(Tensor::view)).collect();
    let results = millrace_ops::build(op, operands.len(), outputs)?.evaluate(&operands, usize::MAX);
    results.map_err(|error| error.within(format_args!("{} of constants", op.name)))
}
