//! Tries each collective through NCCL, with this machine's GPUs as the ranks. One GPU will do.

use millrace_cuda::driver::{Pool, try_nccl};

fn main() -> Result<(), String> {
    let pool = Pool::open(None)?;
    let library = try_nccl(pool.gpus()).map_err(|error| error.message)?;
    println!("{library} passed every trial on {} ranks", pool.gpus().len());
    Ok(())
}
