//! A collective's tensors on a GPU, as its group sees them.

use millrace_ir::{Error, Result};
use millrace_ops::collective::{Connection, Connector, DeviceTensors, ThreadWatch, Watch};

use super::communicator::{Communicator, Operation};
use super::gpu::Gpu;
use super::nccl::{Nccl, UniqueId};
use super::stream::Stream;
use super::trial::{SUM, trial};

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
