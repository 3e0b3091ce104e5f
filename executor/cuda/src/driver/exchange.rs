//! A collective's tensors on a GPU, as its group sees them, and the trial that a new communicator must pass.

use millrace_ir::{DType, Error, Result, Tensor};
use millrace_ops::collective::{Collective, Connection, Connector, DeviceTensors, Kind, Reduction, ThreadWatch, Watch};

use super::communicator::{Buffers, Communicator, Operation};
use super::gpu::Gpu;
use super::nccl::{Nccl, UniqueId, unavailable};
use super::stream::Stream;
use crate::command::Address;

const SUM: Kind = Kind::AllReduce { reduction: Reduction::Sum };
/// Elements of a trial for each rank.
const TRIAL_SHARE: usize = 256;

/// A rank's GPU, and the stream of its run.
pub struct Endpoint<'a> {
    pub gpu: &'a Gpu,
    pub stream: &'a Stream,
}

impl Connector for Endpoint<'_> {
    fn library(&self) -> Result<String> {
        Ok(Nccl::get()?.name())
    }

    fn new_id(&self) -> Result<Vec<u8>> {
        Ok(Nccl::get()?.new_id()?.0.to_vec())
    }

    fn connect(
        &self,
        id: &[u8],
        rank: usize,
        ranks: usize,
        lasts: ThreadWatch,
        watch: &mut Watch<'_>,
    ) -> Result<Connection> {
        let id = UniqueId(id.try_into().map_err(|_| Error::internal("an NCCL id has the wrong length"))?);
        let mut communicator = Communicator::new(&self.gpu.context, id, (rank, ranks), lasts, watch)?;
        trial(self.gpu, self.stream, &mut communicator, SUM, watch)?;
        Ok(Box::new(communicator))
    }
}

pub fn communicator_of(connection: &mut Connection) -> Result<&mut Communicator> {
    connection.downcast_mut().ok_or_else(|| Error::internal("the connection is not NCCL's"))
}

pub struct Exchange<'a> {
    pub endpoint: Endpoint<'a>,
    pub operation: Operation,
}

impl DeviceTensors for Exchange<'_> {
    fn connector(&self) -> &dyn Connector {
        &self.endpoint
    }

    fn exchange(&mut self, connection: &mut Connection, parts: &[usize], watch: &mut Watch<'_>) -> Result<()> {
        let parts = parts.iter().map(|&part| self.operation.parts[part]).collect();
        communicator_of(connection)?.exchange(self.endpoint.stream, &Operation { parts, ..self.operation }, watch)
    }

    fn read_operand(&mut self, part: usize, into: &mut [u8]) -> Result<()> {
        self.endpoint.stream.read(self.operation.parts[part].operand, into)
    }

    fn write_result(&mut self, part: usize, from: &[u8]) -> Result<()> {
        self.endpoint.stream.write(from, self.operation.parts[part].result)
    }
}

/// Exchanges small whole numbers, whose sums are exact in any order, and checks the result.
fn trial(gpu: &Gpu, stream: &Stream, communicator: &mut Communicator, kind: Kind, watch: &mut Watch<'_>) -> Result<()> {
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
