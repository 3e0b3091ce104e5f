//! Owns one attempt at a load: finding or making a plan and its weights, on a thread that may block.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use millrace_checkpoints::{Choices, EMBEDDING, is_described, is_weights};
use millrace_compiler::Options;
use millrace_cuda::driver::Kernels;
use millrace_ir::{Plan, Program, Target, heap};
use millrace_runtime::Prepared;
use millrace_store::Blob;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;

use super::account::Account;
use super::loaded::Resident;
use super::mapping::{Size, Weights};
use super::{Loaded, Loader, LocalBlobs, Recipe};
use crate::devices::{OnGpus, Runnable, StoredCubins};
use crate::error::{Error, Result};
use crate::host;
use crate::memory::Charge;

/// What each of the few turns at compiling may hold uncharged, so that weights which just fit can also be packed.
const UNCHARGED_BYTES: usize = 8 << 20;

pub(super) struct Load<'a> {
    loader: &'a Loader,
    account: &'a Account,
    runtime: &'a Handle,
    pub recipe: &'a Recipe,
    upload: &'a LocalBlobs,
    /// Whoever has a turn never waits for memory.
    turn: Option<OwnedSemaphorePermit>,
    program: Option<Program>,
}

/// A plan with its steps built.
pub(super) struct Built {
    pub prepared: Prepared,
    kernels: Kernels,
    heap_bytes: usize,
}

impl Load<'_> {
    /// Does `work` on a thread of its own. It is begun again if it finds no room part way.
    pub async fn run<T: Send + 'static>(
        loader: Arc<Loader>,
        recipe: Recipe,
        upload: LocalBlobs,
        work: impl Fn(&mut Load<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let runtime = Handle::current();
        host::on_large_stack(move || {
            let (loader, runtime, recipe, upload) = (&*loader, &runtime, &recipe, &upload);
            Account::run(&loader.ledger, runtime, |account| {
                work(&mut Load { loader, account, runtime, recipe, upload, turn: None, program: None })
            })
        })
        .await
    }

    /// The first load of a recipe.
    pub fn first(&mut self) -> Result<Loaded> {
        let started = Instant::now();
        let stored = self.stored_plan()?;
        let plan = if stored.is_some() { "stored" } else { "compiled" };
        let mut built = stored.map_or_else(|| self.compiled_plan(), Ok)?;
        let (weights_bytes, plan_bytes) = (built.prepared.device_weights().start, built.heap_bytes);
        let on_gpus = self.install(std::mem::take(&mut built.kernels), &built.prepared)?;
        let (outline, outline_bytes) = heap::measure(|| Arc::new(built.prepared.plan().outline()));
        // Every node needs the first of several ranks' plans, and only the node that is that rank needs its weights.
        let Options { rank, ranks, .. } = self.recipe.options;
        let is_wanted = (ranks == 1 || rank > 0) && !self.recipe.defers_weights;
        host::unload_code(if is_wanted { weights_bytes } else { 0 });
        let model = is_wanted.then(|| self.model(built, on_gpus.clone())).transpose()?;
        drop(self.account.hand_over(outline_bytes)?);
        let outline_memory = self.loader.ledger.fix(outline_bytes);
        let program = &self.recipe.content.program.digest;
        tracing::info!(%program, plan, read_program = self.program.is_some(), took = ?started.elapsed(), "loaded");
        Ok(Loaded {
            plan: outline,
            weights_bytes: model.as_ref().map_or(weights_bytes, |it| it.model.host_weights_len()),
            plan_bytes,
            on_gpus,
            recipe: self.recipe.clone(),
            resident: Mutex::new(model.map(Arc::new).map(Resident::new)),
            evictions: self.loader.metrics.evictions.clone(),
            _outline_memory: outline_memory,
        })
    }

    /// The model of a recipe that has been loaded before.
    pub fn again(&mut self, on_gpus: Option<Arc<OnGpus>>) -> Result<Runnable> {
        let built = self.known_plan()?;
        self.model(built, on_gpus)
    }

    /// Lends the whole plan of a recipe that has been loaded before, and maps no weights for it.
    pub fn with_whole_plan<T>(&mut self, loaded: &Loaded, work: impl FnOnce(&Plan) -> T) -> Result<T> {
        // The model cannot be evicted while it is held, so it may be what left no room.
        Ok(match loaded.resident().filter(|_| !self.account.was_short()) {
            Some(model) => work(model.plan()),
            None => work(self.known_plan()?.prepared.plan()),
        })
    }

    /// A charge for bytes that outlast the load.
    pub fn keep(&self, bytes: usize) -> Result<Charge> {
        self.account.hand_over(bytes)
    }

    pub fn compile(&mut self, target: &dyn Target) -> Result<Plan> {
        let Recipe { content, choices, options, .. } = self.recipe;
        let program = self.program()?;
        let has_pooling = program.outputs.last().is_some_and(|output| output.name == EMBEDDING);
        let was_asked_for = *choices != Choices::default() || content.files.keys().any(|name| is_weights(name));
        match millrace_compiler::compile(program, options, target) {
            // An ONNX file is whole without what happens to lie beside it.
            Err(_) if has_pooling && !was_asked_for => {
                // Weights are packed from the program that has the pooling, so literals must be numbered as there.
                let mut bare = Program { literals: self.import_alone(true)?.literals, ..self.import_alone(false)? };
                self.splice_callees(&mut bare)?;
                Ok(millrace_compiler::compile(&bare, options, target)?)
            }
            compiled => Ok(compiled?),
        }
    }

    /// Waits for a turn at compiler work, and keeps it to the end.
    pub fn take_turn(&mut self) {
        if self.turn.is_none() {
            let turn = self.wait(self.loader.compilations.clone().acquire_owned());
            self.turn = Some(turn.expect("the semaphore is never closed"));
            self.account.waive(UNCHARGED_BYTES);
        }
    }

    /// What the store's threads allocate and free is not this load's.
    fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        heap::uncounted(|| self.runtime.block_on(future))
    }

    /// Does `work` as a load of a stored version that this one calls, with this one's account and turn.
    pub fn of_callee<T>(&mut self, recipe: &Recipe, work: impl FnOnce(&mut Load<'_>) -> Result<T>) -> Result<T> {
        let (loader, account, runtime, upload) = (self.loader, self.account, self.runtime, &LocalBlobs::new());
        let mut load = Load { loader, account, runtime, recipe, upload, turn: self.turn.take(), program: None };
        let outcome = work(&mut load);
        self.turn = load.turn;
        outcome
    }

    pub fn known_plan(&mut self) -> Result<Built> {
        let local = self.loader.files.read_plan(&self.loader.plan_name(self.recipe));
        if let Some(built) = local.and_then(|bytes| self.build(&bytes).ok()) {
            return Ok(built);
        }
        self.stored_plan()?.map_or_else(|| self.compiled_plan(), Ok)
    }

    fn stored_plan(&mut self) -> Result<Option<Built>> {
        let (store, key) = (&self.loader.store, self.loader.key(self.recipe));
        let Some(len) = self.wait(store.plan_len(&key))? else { return Ok(None) };
        // The driver's buffer, its row, and the bytes that it gives.
        heap::reserve(3 * len);
        let Some(bytes) = self.wait(store.plan(&key))? else { return Ok(None) };
        heap::add_pages(bytes.len());
        let built = self.build(&bytes);
        match &built {
            Ok(_) => {
                self.loader.metrics.plan_cache_hits.inc();
                self.keep_locally(&bytes);
            }
            Err(error) => tracing::warn!(error = ?error.message, "compiling again in place of a stored plan"),
        }
        Ok(built.ok())
    }

    fn compiled_plan(&mut self) -> Result<Built> {
        // Going through bytes cuts every tie to the mapped program, and runs exactly what a replica will.
        let bytes = self.compile(self.loader.devices.target())?.to_bytes();
        self.loader.metrics.plan_compilations.inc();
        if bytes.len() > 256 << 10 {
            // The weights are about to take the place of the compiler's heap.
            host::trim_heap();
        }
        let built = self.build(&bytes)?;
        self.keep_locally(&bytes);
        // An upload may yet be refused, so its plan is stored only with its version.
        if self.upload.is_empty() {
            heap::reserve(2 * bytes.len());
            if let Err(error) = self.wait(self.loader.store.put_plan(&self.loader.record(self.recipe, bytes))) {
                tracing::warn!(%error, "could not store a plan");
            }
        }
        Ok(built)
    }

    fn build(&self, plan: &[u8]) -> millrace_ir::Result<Built> {
        let mut kernels = Kernels::default();
        let (prepared, bytes) = heap::measure(|| {
            Prepared::with_device(Arc::new(Plan::from_bytes(plan)?), &self.loader.devices.cpu, Some(&mut kernels))
        });
        let prepared = prepared?;
        Ok(Built { heap_bytes: bytes + prepared.growth_bytes(), prepared, kernels })
    }

    fn keep_locally(&self, plan: &[u8]) {
        let (Loader { owners, files, .. }, name) = (self.loader, self.loader.plan_name(self.recipe));
        if let Err(error) = owners.add(&name, &self.recipe.owner()).and_then(|()| files.write_plan(&name, plan)) {
            tracing::warn!(%error, "this plan gets no cache file, and will be read from the store after an eviction");
        }
    }

    fn install(&self, kernels: Kernels, prepared: &Prepared) -> Result<Option<Arc<OnGpus>>> {
        let Some(pool) = self.loader.devices.pool().filter(|_| !kernels.is_empty()) else { return Ok(None) };
        let content = self.recipe.content.digest();
        let cubins =
            StoredCubins { store: &self.loader.store, runtime: self.runtime, content, build: self.loader.build };
        let program = heap::uncounted(|| pool.install(kernels, prepared, &cubins))?;
        Ok(Some(Arc::new(OnGpus { pool: pool.clone(), program })))
    }

    fn model(&mut self, mut built: Built, on_gpus: Option<Arc<OnGpus>>) -> Result<Runnable> {
        let plan_memory = self.account.hand_over(built.heap_bytes)?;
        let lent = self.borrow_weights(&mut built.prepared)?;
        let weights = self.weights(&built.prepared)?;
        Ok(Runnable { model: weights.load(built.prepared, &lent)?, on_gpus, _plan_memory: Some(plan_memory) })
    }

    /// Only the host's part is charged, unless there is no file for the GPU's part to stay in.
    pub fn weights(&mut self, prepared: &Prepared) -> Result<Weights> {
        let (loader, account, key, len) = (self.loader, self.account, prepared.weights_key(), prepared.weights_len());
        let size = Size { len, on_host: prepared.device_weights().start };
        loader.ledger.check_could_fit(size.on_host, "the program's weights")?;
        if len > 0
            && let Err(error) = loader.owners.add(key, &self.recipe.owner())
        {
            tracing::warn!(%error, "these weights will not stay in the cache");
        }
        let room = || {
            account.set_aside(size.on_host)?;
            heap::add_pages(size.on_host);
            account.hand_over(size.on_host)
        };
        if let Some(weights) = loader.files.get(key, size, room)? {
            return Ok(weights);
        }
        let program = self.program()?;
        host::unload_code(size.on_host);
        account.set_aside(size.on_host)?;
        loader.files.get_or_pack(key, size, |into, unload| {
            let held = if unload.is_some() { size.on_host } else { len };
            loader.ledger.check_could_fit(held, "with no room on disk under --cache-limit, the program's weights")?;
            account.set_aside(held)?;
            prepared.pack_weights(program, into, unload)?;
            account.hand_over(held)
        })
    }

    fn program(&mut self) -> Result<&Program> {
        let program = match self.program.take() {
            Some(program) => program,
            None => {
                let mut program =
                    self.import_alone(is_described(|name| self.recipe.content.files.contains_key(name)))?;
                self.splice_callees(&mut program).map(|()| program)?
            }
        };
        Ok(self.program.insert(program))
    }

    /// The program with its calls as they are written.
    pub fn import_alone(&mut self, is_described: bool) -> Result<Program> {
        self.take_turn();
        let (program, files) = (self.bytes(&self.recipe.content.program)?, self.files()?);
        if self.recipe.options.paged && millrace_checkpoints::is_config(&program, &files) {
            return Ok(millrace_checkpoints::import_step(&program, &files)?);
        }
        Ok(millrace_checkpoints::import_version(program, &files, self.recipe.choices, is_described)?)
    }

    pub fn files(&self) -> Result<BTreeMap<String, Bytes>> {
        self.recipe.content.files.iter().map(|(name, file)| Ok((name.clone(), self.bytes(file)?))).collect()
    }

    pub fn bytes(&self, blob: &Blob) -> Result<Bytes> {
        heap::uncounted(|| self.fetch(blob))
    }

    fn fetch(&self, blob: &Blob) -> Result<Bytes> {
        if let Some(bytes) = self.upload.get(&blob.digest) {
            return Ok(bytes.clone());
        }
        let mut file = tempfile::tempfile_in(self.loader.scratch_folder()).map_err(Error::disk)?;
        let mut reader = self.loader.store.read_blob(blob);
        while let Some(chunk) = self.runtime.block_on(reader.next_chunk())? {
            file.write_all(&chunk).map_err(Error::disk)?;
        }
        host::map_file(&file).map_err(Error::disk)
    }
}
