//! Small exchanges with known results, which a new communicator must get right.

use millrace_ir::{DType, Error, Result, Tensor};
use millrace_ops::collective::{Collective, Kind, Reduction, Watch};

use super::communicator::{Buffers, Communicator, Operation};
use super::gpu::Gpu;
use super::nccl::{Nccl, unavailable};
use super::stream::Stream;
use crate::command::Address;

pub const SUM: Kind = Kind::AllReduce { reduction: Reduction::Sum };
/// Elements of a trial for each rank.
const TRIAL_SHARE: usize = 256;

/// Exchanges small whole numbers, whose sums are exact in any order, and checks the result.
pub fn trial(
    gpu: &Gpu,
    stream: &Stream,
    communicator: &mut Communicator,
    kind: Kind,
    watch: &mut Watch<'_>,
) -> Result<()> {
    let (rank, ranks) = (communicator.rank, communicator.ranks);
    let (len, element) = (TRIAL_SHARE * ranks, |rank: usize, at: usize| (at % 1021 + rank) as f32);
    let (sum, mine) = (|at| (0..ranks).map(|rank| element(rank, at)).sum::<f32>(), rank * TRIAL_SHARE);
    let expected = Tensor::vector(match kind {
        Kind::AllReduce { .. } => (0..len).map(sum).collect(),
        Kind::ReduceScatter { .. } => (mine..mine + TRIAL_SHARE).map(sum).collect(),
        Kind::AllGather { .. } => (0..len * ranks).map(|at| element(at / len, at % len)).collect(),
        Kind::AllToAll { .. } => (0..len).map(|at| element(at / TRIAL_SHARE, mine + at % TRIAL_SHARE)).collect(),
        Kind::Broadcast { root } => (0..len).map(|at| element(root, at)).collect(),
    });
    let operand = Tensor::vector((0..len).map(|at| element(rank, at)).collect());
    let (bytes, mut found) = (operand.size_bytes(), vec![0; expected.size_bytes()]);
    let memory = gpu.allocate(bytes + found.len())?;
    let buffers = Buffers { operand: memory.address, result: memory.address + bytes as Address, bytes };
    stream.write(operand.view().bytes(), buffers.operand)?;
    let operation = Operation { collective: Collective { instance: 0, kind }, dtype: DType::F32, parts: vec![buffers] };
    let exchanged = communicator.exchange(stream, &operation, watch);
    // Even after an abort, this waits for the stream before the memory is freed.
    exchanged.and(stream.read(buffers.result, &mut found))?;
    match found == expected.view().bytes() {
        true => Ok(()),
        false => Err(unavailable(format!("a trial {} gave a wrong result", kind.name()))),
    }
}

/// Tries each collective with these GPUs as the ranks, and gives NCCL's name and version.
pub fn try_nccl(gpus: &[Gpu]) -> Result<String> {
    let (nccl, reduction, axis) = (Nccl::get()?, Reduction::Sum, 0);
    let (id, root) = (nccl.new_id()?, gpus.len().saturating_sub(1));
    let run = |rank: usize| {
        let (gpu, watch) = (&gpus[rank], &mut || Ok(()));
        gpu.context.bind()?;
        let stream = Stream::new(&gpu.context)?;
        let mut communicator = Communicator::new(&gpu.context, id, (rank, gpus.len()), Box::new(|| Ok(())), watch)?;
        [SUM, Kind::ReduceScatter { reduction, axis }, Kind::AllGather { axis }, Kind::AllToAll { axis }]
            .into_iter()
            .chain([Kind::Broadcast { root }])
            .try_for_each(|kind| trial(gpu, &stream, &mut communicator, kind, watch))
            .map(|()| communicator)
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..gpus.len()).map(|rank| scope.spawn(move || run(rank))).collect();
        let ends = threads.into_iter().map(|it| it.join().unwrap_or_else(|_| Err(Error::internal("a rank panicked"))));
        // None is aborted while another rank may still need it.
        ends.collect::<Result<Vec<_>>>()?.iter_mut().for_each(|end| _ = end.abort(unavailable("the trial is over")));
        Ok(nccl.name())
    })
}
