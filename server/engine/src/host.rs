//! Owns what the server asks of the operating system and the allocator.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use memmap2::{Mmap, UncheckedAdvice};
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::error::{Code, Error, Result};

/// For threads that walk users' programs. Only the pages that are touched cost memory.
pub const LARGE_STACK_BYTES: usize = 256 << 20;

/// Runs compiler work on a thread of its own, and gives back the heap that it used.
pub async fn on_large_stack<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let thread = std::thread::Builder::new().name("compile".into()).stack_size(LARGE_STACK_BYTES);
    let spawned = thread.spawn(move || {
        give_way_to_serving();
        // Nobody is waiting if this fails, and then the result is not needed.
        let _ = sender.send(work());
        trim_heap();
    });
    spawned.map_err(|error| Code::Overloaded.error(format!("cannot start a thread: {error}")))?;
    receiver.await.map_err(|_| Error::panicked("compiling"))?
}

/// Leaves this thread about a quarter of a core that is contended: requests go first, and a rollout still ends.
fn give_way_to_serving() {
    #[cfg(target_os = "linux")]
    // On Linux it affects only the calling thread.
    let _ = rustix::process::nice(5);
}

/// Raises the limit on open files as far as the process may, and gives it.
pub fn raise_open_file_limit() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this is refused, the old limit holds.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// On the file's disk.
pub fn free_bytes(file: &File) -> io::Result<u64> {
    Ok(rustix::fs::fstatvfs(file).map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize))?)
}

pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// Returns freed memory to the operating system.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: malloc_trim has no preconditions, and takes the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Takes the pages of this program's code and constants out of the process. Those that are used come back from the file.
///
/// Starting and compiling touch two thirds of them, which is more than a small model's weights, and serving few.
pub fn unload_code(weights_bytes: usize) {
    // Loading less takes no longer than it takes the code that is in use to come back.
    if weights_bytes < 4 << 20 {
        return;
    }
    let (Ok(own), Ok(maps)) = (std::fs::read_link("/proc/self/exe"), File::open("/proc/self/smaps")) else { return };
    for range in unchanged_mappings(BufReader::new(maps), &own.to_string_lossy()) {
        // SAFETY: the mapping is read-only and has no page of its own, so its content stays that of the file.
        unsafe { libc::madvise(std::ptr::without_provenance_mut(range.start), range.len(), libc::MADV_DONTNEED) };
    }
}

/// A program's mappings up to that of its code, but for those that a debugger has written to. Relocated ones follow.
fn unchanged_mappings(smaps: impl BufRead, file: &str) -> Vec<std::ops::Range<usize>> {
    let (mut found, mut current, mut has_passed_code) = (Vec::new(), None, false);
    for line in smaps.lines().map_while(io::Result::ok) {
        let mut words = line.split_whitespace();
        let (first, second) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
        if let Some((start, end)) = first.split_once('-') {
            let is_own = line.ends_with(file);
            if std::mem::replace(&mut has_passed_code, is_own && second.contains('x')) {
                break;
            }
            let address = |text| usize::from_str_radix(text, 16).ok();
            current = address(start).zip(address(end)).filter(|_| is_own && !second.contains('w'));
        } else if (first, second) == ("Anonymous:", "0") {
            found.extend(current.take().map(|(start, end)| start..end));
        }
    }
    found
}

/// Fixes thresholds that glibc would otherwise raise as far as 32 and 64 MiB a thread, keeping that much for ever.
/// Buffers the size of an ordinary request stay on the heap, where they cost no page faults.
///
/// It also keeps the heaps few. `malloc_trim` cannot shrink the top of any but the first, so as threads come and go,
/// each of glibc's default eight a core would creep up to its own peak.
pub fn tune_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: mallopt only sets parameters, and ignores those that it dislikes.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 8 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 16 << 20);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        libc::mallopt(libc::M_ARENA_MAX, cores.div_ceil(4) as libc::c_int);
    }
}

static MAPPED_FILES: Mutex<Vec<Weak<Mmap>>> = Mutex::new(Vec::new());

struct MappedFile(Arc<Mmap>);

impl AsRef<[u8]> for MappedFile {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// A file's bytes, without reading them onto the heap.
pub fn map_file(file: &File) -> io::Result<Bytes> {
    if file.metadata()?.len() == 0 {
        return Ok(Bytes::new());
    }
    // SAFETY: the file must not change while it is mapped. Callers pass either a temporary file that has no name,
    // or one that the operator named on the command line, which is mapped only while the server starts.
    let map = Arc::new(unsafe { Mmap::map(file)? });
    let mut mapped = MAPPED_FILES.lock();
    mapped.retain(|map| map.strong_count() > 0);
    mapped.push(Arc::downgrade(&map));
    Ok(Bytes::from_owner(MappedFile(map)))
}

/// Takes the pages of [`map_file`]'s files out of this process, so that a program and its packed weights are not both
/// resident. They come back from the file when they are read.
pub fn unload_mapped_files() {
    let mapped: Vec<_> = MAPPED_FILES.lock().iter().filter_map(Weak::upgrade).collect();
    for map in mapped {
        // SAFETY: the mapping is shared and read-only, so its content stays that of the file.
        drop(unsafe { map.unchecked_advise(UncheckedAdvice::DontNeed) });
    }
}

/// Awaits work that streams mapped files, without letting their pages pile up.
pub async fn unloading_mapped_files<T>(work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    loop {
        unload_mapped_files();
        if let Ok(done) = tokio::time::timeout(std::time::Duration::from_millis(5), &mut work).await {
            return done;
        }
    }
}

/// Gives a file its disk blocks now, since a full disk under a writable mapping is a signal and not an error.
pub fn reserve(file: &File, len: u64) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    match rustix::io::retry_on_intr(|| rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, len)) {
        // On such a file system, only writing takes blocks.
        Err(rustix::io::Errno::OPNOTSUPP) => {}
        outcome => return Ok(outcome?),
    }
    io::copy(&mut io::Read::take(io::repeat(0), len), &mut &*file)?;
    io::Seek::rewind(&mut &*file)
}

/// Gives a name to a file from [`tempfile::tempfile_in`]. The name never shows part of it.
pub fn name_file(mut file: &File, path: &Path) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        use std::os::fd::AsRawFd;

        use rustix::fs::{AtFlags, CWD, linkat};
        if linkat(CWD, format!("/proc/self/fd/{}", file.as_raw_fd()), CWD, path, AtFlags::SYMLINK_FOLLOW).is_ok() {
            return Ok(());
        }
    }
    // Not every file system can link a file that has no name.
    let mut copy = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    io::Seek::rewind(&mut file)?;
    io::copy(&mut file, &mut copy)?;
    copy.as_file().sync_all()?;
    Ok(copy.persist(path).map(drop)?)
}

/// The machine's memory, or less if a cgroup allows less.
pub fn memory_bytes() -> u64 {
    // SAFETY: sysconf has no preconditions.
    let (pages, page_size) = unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
    let physical = (pages as u64).saturating_mul(page_size as u64);
    let membership = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_memory_limit(Path::new("/sys/fs/cgroup"), &membership).map_or(physical, |limit| limit.min(physical))
}

/// The lowest limit on the process's group or any group above it, under cgroups version 1 or 2.
fn cgroup_memory_limit(mount: &Path, membership: &str) -> Option<u64> {
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (root, file) = match controllers {
            "" => (mount.to_path_buf(), "memory.max"),
            "memory" => (mount.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group: &Path| std::fs::read_to_string(root.join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(group).ancestors().filter_map(read).min()
    };
    membership.lines().filter_map(limit_of).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_code_that_nobody_has_written_to_is_unloaded() {
        let mapping = |(range, rights, file, own_kb)| {
            format!("{range} {rights} 00000000 fe:00 7    {file}\nRss:   8 kB\nAnonymous:   {own_kb} kB\n")
        };
        let smaps = [
            ("1-2", "r--p", "/lib/other", 0),
            ("2-3", "r--p", "/my bin/m", 0),
            ("3-4", "r--p", "/my bin/m", 4),
            ("4-a", "r-xp", "/my bin/m", 0),
            ("a-b", "r--p", "/my bin/m", 0),
            ("b-c", "rw-p", "/my bin/m", 0),
            ("c-d", "r--p", "", 0),
        ];
        assert_eq!(unchanged_mappings(smaps.map(mapping).concat().as_bytes(), "/my bin/m"), [2..3, 4..10]);
    }

    #[test]
    fn the_lowest_cgroup_limit_above_the_process_counts() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in
            [("a/b/memory.max", "max\n"), ("a/memory.max", "500\n"), ("memory/memory.limit_in_bytes", "7")]
        {
            let path = mount.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, limit).unwrap();
        }
        assert_eq!(cgroup_memory_limit(mount.path(), "0::/a/b\n"), Some(500));
        assert_eq!(cgroup_memory_limit(mount.path(), "3:cpu:/a\n2:memory:/hidden/by/the/container\n"), Some(7));
        assert_eq!(cgroup_memory_limit(mount.path(), "0::/\n"), None);
    }
}
