//! Owns the local cache: packed weights, mapped once and shared, and the plans to read back after an eviction.
//!
//! `KEY.weights` holds the weights, from its first byte so that they are page aligned, and then a 16-byte checksum
//! that also covers the key. Files are never changed in place, and never synced: one that a crash has torn fails its
//! checksum and is packed again. `KEY.plan`, in a folder beside the weights', has a checksum of its own.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use memmap2::{Mmap, MmapMut};
use millrace_ir::heap;
use millrace_runtime::Unload;
use parking_lot::Mutex;
use tempfile::NamedTempFile;

use super::mapping::{CHECKSUM_BYTES, DevicePart, Mapping, Size, Weights};
use crate::error::{Code, Result};
use crate::host;
use crate::memory::Charge;

const FINISHED: &str = "weights";
const PLAN: &str = "plan";
const UNFINISHED: &str = "packing";
/// How long a count of the files is trusted, since others may add to the folders.
const RECOUNT: Duration = Duration::from_secs(60);
/// For the host's part. Huge pages, where the file system has them, let a decoder stream its weights faster.
#[cfg(target_os = "linux")]
const ADVICE: [memmap2::Advice; 2] = [memmap2::Advice::HugePage, memmap2::Advice::PopulateRead];

/// Locked while its weights are verified or packed, so that each is done once.
type Slot = Arc<Mutex<Weak<Mapping>>>;

pub struct FileCache {
    folder: PathBuf,
    plans_folder: PathBuf,
    limit_bytes: u64,
    slots: Mutex<HashMap<String, Slot>>,
    /// At least the bytes of all the files, and when they were counted. Held from making room until taking it.
    used: Mutex<(u64, Instant)>,
}

impl FileCache {
    pub fn open(folder: &Path, limit_bytes: u64) -> io::Result<Self> {
        let (plans_folder, used) = (folder.with_extension("plans"), Mutex::new((0, Instant::now())));
        let cache = Self { folder: folder.into(), plans_folder, limit_bytes, slots: Mutex::default(), used };
        cache.used.lock().0 = cache.make_room(0)?.unwrap_or(limit_bytes);
        Ok(cache)
    }

    /// It is made again if it has been deleted. If that fails, so does its next use.
    pub fn folder(&self) -> &Path {
        drop(make_folder(&self.folder));
        &self.folder
    }

    pub fn read_plan(&self, key: &str) -> Option<Vec<u8>> {
        let mut file = File::open(self.plan_path(key)).ok()?;
        let len = file.metadata().ok()?.len();
        let mut plan = heap::filled(0, (len <= self.limit_bytes).then_some(len as usize)?);
        let _ = file.set_modified(SystemTime::now());
        file.read_exact(&mut plan).ok().map(|()| plan)
    }

    pub fn write_plan(&self, key: &str, plan: &[u8]) -> io::Result<()> {
        remove(&self.plan_path(key));
        let mut file = self.reserve(&self.plans_folder, plan.len() as u64)?;
        file.write_all(plan)?;
        Ok(file.persist(self.plan_path(key)).map(drop)?)
    }

    /// Weights that are mapped already, or in a sound file. `room` is asked before any are mapped.
    pub fn get(&self, key: &str, size: Size, room: impl FnOnce() -> Result<Charge>) -> Result<Option<Weights>> {
        if size.len == 0 {
            return Ok(Some(Weights::default()));
        }
        self.share(key, || {
            let Ok(file) = File::open(self.path(key)) else { return Ok(None) };
            Ok(self.read(&file, key, size, room()?))
        })
    }

    /// `pack` gives the charge for what it has left resident. Weights that cannot go in a file are kept in memory alone,
    /// and then it has no way to unload any.
    pub fn get_or_pack(
        &self,
        key: &str,
        size: Size,
        pack: impl FnOnce(&mut [u8], Option<&Unload<'_>>) -> Result<Charge>,
    ) -> Result<Weights> {
        self.share(key, || self.pack(key, size, pack).map(Some)).map(Option::unwrap_or_default)
    }

    /// Of the finished files.
    pub fn keys(&self) -> io::Result<HashSet<String>> {
        let finished =
            |path: &PathBuf| path.extension().is_some_and(|extension| extension == FINISHED || extension == PLAN);
        Ok(self
            .paths()?
            .into_iter()
            .filter(finished)
            .filter_map(|path| Some(path.file_stem()?.to_str()?.into()))
            .collect())
    }

    /// Mappings of the file stay valid.
    pub fn delete(&self, key: &str) {
        remove(&self.path(key));
        remove(&self.plan_path(key));
    }

    fn paths(&self) -> io::Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for folder in [&self.folder, &self.plans_folder] {
            make_folder(folder)?;
            fs::read_dir(folder)?.try_for_each(|entry| entry.map(|entry| paths.push(entry.path())))?;
        }
        Ok(paths)
    }

    fn plan_path(&self, key: &str) -> PathBuf {
        self.plans_folder.join(key).with_extension(PLAN)
    }

    fn path(&self, key: &str) -> PathBuf {
        self.folder.join(key).with_extension(FINISHED)
    }

    fn slot(&self, key: &str) -> Slot {
        let mut slots = self.slots.lock();
        // Only when the table is full, so that a load's cost does not grow with the number of models.
        if slots.len() >= slots.capacity() {
            slots.retain(|_, slot| is_in_use(slot));
            let live = slots.len();
            slots.reserve(live);
        }
        slots.entry(key.into()).or_default().clone()
    }

    fn share(&self, key: &str, map: impl FnOnce() -> Result<Option<Mapping>>) -> Result<Option<Weights>> {
        let slot = self.slot(key);
        let mut slot = slot.lock();
        let mapping = match slot.upgrade() {
            Some(mapping) => Some(mapping),
            None => map()?.map(Arc::new),
        };
        *slot = mapping.as_ref().map(Arc::downgrade).unwrap_or_default();
        Ok(mapping.map(|mapping| Weights(Some(mapping))))
    }

    fn read(&self, file: &File, key: &str, size: Size, _memory: Charge) -> Option<Mapping> {
        let (path, len) = (self.path(key), size.len);
        // SAFETY: the cache's files are replaced by renaming and removed by unlinking, never changed in place.
        let map = unsafe { Mmap::map(file) }.ok().filter(|map| map.len() == len + CHECKSUM_BYTES);
        let map = map.and_then(|map| {
            #[cfg(target_os = "linux")]
            ADVICE.into_iter().for_each(|advice| drop(map.advise_range(advice, 0, size.on_host)));
            // SAFETY: the mapping is shared, and is kept with the part.
            let part = unsafe { DevicePart::of(&map, size) };
            let is_sound = map[len..] == part.checksum(key, &map[..len]);
            is_sound.then_some(Mapping { map, len, device_part: Some(part), _memory })
        });
        if map.is_none() {
            tracing::warn!(file = ?path, "packing weights again in place of a damaged file");
            remove(&path);
        }
        // The time orders evictions, so failing to set it costs nothing but an early one.
        let _ = file.set_modified(SystemTime::now());
        map
    }

    fn pack(
        &self,
        key: &str,
        size: Size,
        pack: impl FnOnce(&mut [u8], Option<&Unload<'_>>) -> Result<Charge>,
    ) -> Result<Mapping> {
        let len = size.len;
        let no_memory = |error| Code::Unavailable.error(format!("cannot map {len} bytes of weights: {error}"));
        let (file, mut map) = match self.create(size) {
            Ok((file, map)) => (Some(file), map),
            Err(error) => {
                tracing::warn!(%error, "these weights get no cache file, and will be packed at every start");
                (None, MmapMut::map_anon(len + CHECKSUM_BYTES).map_err(no_memory)?)
            }
        };
        // SAFETY: with a file, the mapping is shared. It stays where it is, and is kept with the part.
        let device_part = file.as_ref().map(|_| unsafe { DevicePart::of(&map, size) });
        let unload = device_part.map(|part| move |bytes| part.unload(bytes));
        let (weights, trailer) = map.split_at_mut(len);
        let _memory = pack(weights, unload.as_ref().map(|unload| unload as &Unload<'_>))?;
        if let Some((file, part)) = file.zip(device_part) {
            let checksum = part.checksum(key, weights);
            trailer.copy_from_slice(&checksum);
            if let Err(error) = file.persist(self.path(key)) {
                tracing::warn!(%error, "could not keep a file of packed weights");
            }
        }
        Ok(Mapping { map: map.make_read_only().map_err(no_memory)?, len, device_part, _memory })
    }

    /// A new file of this size, for which there is room.
    fn reserve(&self, folder: &Path, len: u64) -> io::Result<NamedTempFile> {
        let mut used = self.used.lock();
        if used.0 + len > self.limit_bytes || used.1.elapsed() > RECOUNT {
            let no_room = || io::Error::other("there is no room under --cache-limit");
            *used = (self.make_room(len)?.ok_or_else(no_room)?, Instant::now());
        }
        used.0 += len;
        make_folder(folder)?;
        let file = NamedTempFile::with_suffix_in(format!(".{UNFINISHED}"), folder)?;
        // The lock tells a file that is being packed from one that a killed process left.
        file.as_file().lock()?;
        host::reserve(file.as_file(), len)?;
        Ok(file)
    }

    fn create(&self, size: Size) -> io::Result<(NamedTempFile, MmapMut)> {
        let file = self.reserve(&self.folder, (size.len + CHECKSUM_BYTES) as u64)?;
        // SAFETY: the file is new, and nothing else opens it until it is renamed.
        let map = unsafe { MmapMut::map_mut(file.as_file())? };
        #[cfg(target_os = "linux")]
        drop(map.advise_range(memmap2::Advice::HugePage, 0, size.on_host));
        Ok((file, map))
    }

    /// Deletes files that are not in use, least recently loaded first, until `wanted` more bytes fit, and gives
    /// the size of those that are left. If that could never be enough it keeps them all, and gives `None`.
    fn make_room(&self, wanted: u64) -> io::Result<Option<u64>> {
        let (mut in_use, mut spare) = (0, Vec::new());
        for path in self.paths()? {
            let Ok(metadata) = path.metadata() else { continue };
            match path.extension().and_then(|extension| extension.to_str()) {
                Some(UNFINISHED) if File::open(&path).is_ok_and(|file| file.try_lock().is_ok()) => remove(&path),
                Some(FINISHED | PLAN) if !self.is_mapped(&path) => {
                    spare.push((metadata.modified()?, metadata.len(), path))
                }
                Some(UNFINISHED | FINISHED) => in_use += metadata.len(),
                _ => {}
            }
        }
        let Some(mut room) = self.limit_bytes.checked_sub(in_use + wanted) else { return Ok(None) };
        spare.sort();
        if wanted > 0 && spare.iter().map(|(_, len, _)| len).sum::<u64>() > room {
            // A few more than it must, or a full folder of many files would be read again for every new one.
            spare.drain(..spare.len() / 64).for_each(|(_, _, path)| remove(&path));
        }
        for (_, len, path) in spare.iter().rev() {
            match room.checked_sub(*len) {
                Some(left) => room = left,
                None => remove(path),
            }
        }
        Ok(Some(self.limit_bytes - wanted - room))
    }

    fn is_mapped(&self, path: &Path) -> bool {
        let key = path.file_stem().and_then(|stem| stem.to_str()).unwrap_or_default();
        self.slots.lock().get(key).is_some_and(is_in_use)
    }
}

fn make_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

fn is_in_use(slot: &Slot) -> bool {
    Arc::strong_count(slot) > 1 || slot.try_lock().is_none_or(|mapping| mapping.strong_count() > 0)
}

pub(super) fn remove(path: &Path) {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => tracing::warn!(file = ?path, %error, "cannot delete"),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use bytes::Bytes;

    use super::*;
    use crate::error::Error;
    use crate::memory::Ledger;

    const LEN: usize = 1000;
    const SIZE: Size = Size { len: LEN, on_host: LEN };
    const FILE_BYTES: u64 = (LEN + CHECKSUM_BYTES) as u64;

    /// Its sibling for plans is deleted with it.
    struct Folder {
        path: PathBuf,
        _parent: tempfile::TempDir,
    }

    impl Folder {
        fn new() -> Self {
            let parent = tempfile::tempdir().unwrap();
            make_folder(&parent.path().join("cache")).unwrap();
            Self { path: parent.path().join("cache"), _parent: parent }
        }

        fn path(&self) -> &Path {
            &self.path
        }
    }

    fn open(folder: &Path, files: u64) -> FileCache {
        FileCache::open(folder, files * FILE_BYTES).unwrap()
    }

    fn room() -> Charge {
        Ledger::of(LEN).record(LEN)
    }

    fn get(cache: &FileCache, key: &str) -> Option<Bytes> {
        cache.get(key, SIZE, || Ok(room())).unwrap().map(Bytes::from_owner)
    }

    fn pack(cache: &FileCache, key: &str) -> Bytes {
        let fill = |into: &mut [u8], _: Option<&Unload<'_>>| {
            into.fill(key.as_bytes()[0]);
            Ok(room())
        };
        Bytes::from_owner(cache.get_or_pack(key, SIZE, fill).unwrap())
    }

    fn files(folder: &Path) -> Vec<String> {
        let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<String> = names.collect();
        names.sort();
        names
    }

    #[test]
    fn equal_weights_are_mapped_and_counted_once() {
        let folder = Folder::new();
        let cache = open(folder.path(), 9);
        pack(&cache, "a");
        let ledger = Ledger::of(9 * LEN);
        let counted = || Bytes::from_owner(cache.get("a", SIZE, || Ok(ledger.record(LEN))).unwrap().unwrap());
        let held = [counted(), pack(&cache, "a"), counted()];
        assert!(held.iter().all(|each| each.as_ptr() == held[0].as_ptr()));
        assert_eq!(ledger.used(), LEN);
        drop(held);
        assert_eq!(ledger.used(), 0);
        assert_eq!(get(&open(folder.path(), 9), "a").unwrap(), [b'a'; LEN][..]);
    }

    #[test]
    fn a_damaged_short_or_misnamed_file_is_not_trusted() {
        let folder = Folder::new();
        let cache = open(folder.path(), 9);
        pack(&cache, "a");
        let sound = fs::read(cache.path("a")).unwrap();
        let mut flipped = sound.clone();
        flipped[LEN / 2] ^= 1;
        for (key, bytes) in [("a", &flipped[..]), ("a", &sound[..LEN]), ("a", &[]), ("b", &sound)] {
            fs::write(cache.path(key), bytes).unwrap();
            assert_eq!(get(&cache, key), None);
            assert!(!cache.path(key).exists());
        }
    }

    #[test]
    fn the_oldest_spare_file_makes_room_and_a_mapped_one_never_does() {
        let folder = Folder::new();
        let cache = open(folder.path(), 3);
        let _held = pack(&cache, "a");
        for (key, seconds) in [("a", 1), ("b", 3), ("c", 2)] {
            pack(&cache, key);
            let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
            File::open(cache.path(key)).unwrap().set_modified(time).unwrap();
        }
        let _also_held = [pack(&cache, "d"), pack(&cache, "b")];
        assert_eq!(files(folder.path()), ["a.weights", "b.weights", "d.weights"]);

        assert_eq!(pack(&cache, "e"), [b'e'; LEN][..], "weights that do not fit are still served");
        assert_eq!(files(folder.path()), ["a.weights", "b.weights", "d.weights"]);
    }

    #[test]
    fn plans_count_under_the_limit_and_outlive_no_deletion() {
        let folder = Folder::new();
        let cache = open(folder.path(), 1);
        cache.write_plan("p", b"steps").unwrap();
        assert_eq!((cache.read_plan("p").unwrap(), cache.keys().unwrap()), (b"steps".into(), ["p".into()].into()));
        cache.delete("p");
        assert_eq!(cache.read_plan("p"), None);
        cache.write_plan("p", b"steps").unwrap();
        let _held = pack(&cache, "a");
        assert!(cache.read_plan("p").is_none() && cache.write_plan("p", b"steps").is_err());
    }

    #[test]
    fn unfinished_files_do_not_stay() {
        let folder = Folder::new();
        fs::write(folder.path().join("left-by-a-kill.packing"), "half").unwrap();
        assert!(open(folder.path(), 9).get_or_pack("a", SIZE, |_, _| Err(Error::invalid("no"))).is_err());
        assert_eq!(files(folder.path()), [""; 0]);
    }
}
