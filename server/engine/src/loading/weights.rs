//! Packed weights in local files, mapped once and shared.
//!
//! `KEY.weights` holds the weights, from its first byte so that they are page aligned, and then a 16-byte checksum
//! that also covers the key. Files are never changed in place, and never synced: one that a crash has torn fails its
//! checksum and is packed again.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use bytes::Bytes;
use memmap2::{Mmap, MmapMut};
use parking_lot::Mutex;
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::error::{Code, Result};
use crate::host;
use crate::memory::Charge;

const CHECKSUM_BYTES: usize = 16;
const FINISHED: &str = "weights";
const UNFINISHED: &str = "packing";
/// Huge pages, where the file system has them, let a decoder stream its weights faster.
#[cfg(target_os = "linux")]
const ADVICE: [memmap2::Advice; 2] = [memmap2::Advice::HugePage, memmap2::Advice::PopulateRead];

fn checksum(key: &str, weights: &[u8]) -> [u8; CHECKSUM_BYTES] {
    (xxh3_128(weights) ^ u128::from(xxh3_64(key.as_bytes()))).to_le_bytes()
}

struct Mapping {
    map: Mmap,
    len: usize,
    _memory: Charge,
}

struct SharedMapping(Arc<Mapping>);

impl AsRef<[u8]> for SharedMapping {
    fn as_ref(&self) -> &[u8] {
        &self.0.map[..self.0.len]
    }
}

/// Locked while its weights are verified or packed, so that each is done once.
type Slot = Arc<Mutex<Weak<Mapping>>>;

pub struct WeightCache {
    folder: PathBuf,
    limit_bytes: u64,
    slots: Mutex<HashMap<String, Slot>>,
    /// Held from making room until taking it.
    reserving: Mutex<()>,
}

impl WeightCache {
    pub fn open(folder: &Path, limit_bytes: u64) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let cache = Self { folder: folder.into(), limit_bytes, slots: Mutex::default(), reserving: Mutex::new(()) };
        cache.make_room(0)?;
        Ok(cache)
    }

    /// Weights that are mapped already, or in a sound file. `room` is asked before any are mapped.
    pub fn get(&self, key: &str, len: usize, room: impl FnOnce() -> Result<Charge>) -> Result<Option<Bytes>> {
        if len == 0 {
            return Ok(Some(Bytes::new()));
        }
        self.share(key, len, || {
            let Ok(file) = File::open(self.path(key)) else { return Ok(None) };
            let memory = room()?;
            Ok(self.read(&file, key, len).map(|map| (map, memory)))
        })
    }

    /// Weights that cannot go in a file are kept in memory alone.
    pub fn get_or_pack(
        &self,
        key: &str,
        len: usize,
        memory: Charge,
        pack: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Bytes> {
        self.share(key, len, || Ok(Some((self.pack(key, len, pack)?, memory)))).map(Option::unwrap_or_default)
    }

    /// Of the finished files.
    pub fn keys(&self) -> io::Result<HashSet<String>> {
        let names = fs::read_dir(&self.folder)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
        Ok(names
            .iter()
            .filter_map(|name| Some(name.to_str()?.strip_suffix(FINISHED)?.strip_suffix('.')?.into()))
            .collect())
    }

    /// Mappings of the file stay valid.
    pub fn delete(&self, key: &str) {
        remove(&self.path(key));
    }

    fn path(&self, key: &str) -> PathBuf {
        self.folder.join(key).with_extension(FINISHED)
    }

    fn slot(&self, key: &str) -> Slot {
        let mut slots = self.slots.lock();
        slots.retain(|_, slot| is_in_use(slot));
        slots.entry(key.into()).or_default().clone()
    }

    fn share(
        &self,
        key: &str,
        len: usize,
        map: impl FnOnce() -> Result<Option<(Mmap, Charge)>>,
    ) -> Result<Option<Bytes>> {
        let slot = self.slot(key);
        let mut slot = slot.lock();
        let mapping = match slot.upgrade() {
            Some(mapping) => Some(mapping),
            None => map()?.map(|(map, _memory)| Arc::new(Mapping { map, len, _memory })),
        };
        *slot = mapping.as_ref().map(Arc::downgrade).unwrap_or_default();
        Ok(mapping.map(|mapping| Bytes::from_owner(SharedMapping(mapping))))
    }

    fn read(&self, file: &File, key: &str, len: usize) -> Option<Mmap> {
        let path = self.path(key);
        // SAFETY: the cache's files are replaced by renaming and removed by unlinking, never changed in place.
        let map = unsafe { Mmap::map(file) }.ok();
        #[cfg(target_os = "linux")]
        map.iter().for_each(|map| ADVICE.into_iter().for_each(|advice| drop(map.advise(advice))));
        let map = map.filter(|map| map.len() == len + CHECKSUM_BYTES && map[len..] == checksum(key, &map[..len]));
        if map.is_none() {
            tracing::warn!(file = ?path, "packing weights again in place of a damaged file");
            remove(&path);
        }
        // The time orders evictions, so failing to set it costs nothing but an early one.
        let _ = file.set_modified(SystemTime::now());
        map
    }

    fn pack(&self, key: &str, len: usize, pack: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Mmap> {
        let no_memory = |error| Code::Unavailable.error(format!("cannot map {len} bytes of weights: {error}"));
        let (file, mut map) = match self.create(len + CHECKSUM_BYTES) {
            Ok((file, map)) => (Some(file), map),
            Err(error) => {
                tracing::warn!(%error, "these weights get no cache file, and will be packed at every start");
                (None, MmapMut::map_anon(len + CHECKSUM_BYTES).map_err(no_memory)?)
            }
        };
        let (weights, trailer) = map.split_at_mut(len);
        pack(weights)?;
        if let Some(file) = file {
            trailer.copy_from_slice(&checksum(key, weights));
            if let Err(error) = file.persist(self.path(key)) {
                tracing::warn!(%error, "could not keep a file of packed weights");
            }
        }
        map.make_read_only().map_err(no_memory)
    }

    fn create(&self, len: usize) -> io::Result<(NamedTempFile, MmapMut)> {
        let _reserving = self.reserving.lock();
        if !self.make_room(len as u64)? {
            return Err(io::Error::other("there is no room under --cache-limit"));
        }
        let file = NamedTempFile::with_suffix_in(format!(".{UNFINISHED}"), &self.folder)?;
        // The lock tells a file that is being packed from one that a killed process left.
        file.as_file().lock()?;
        host::reserve(file.as_file(), len as u64)?;
        // SAFETY: the file is new, and nothing else opens it until it is renamed.
        let map = unsafe { MmapMut::map_mut(file.as_file())? };
        #[cfg(target_os = "linux")]
        drop(map.advise(memmap2::Advice::HugePage));
        Ok((file, map))
    }

    /// Deletes files that are not in use, least recently loaded first, until `wanted` more bytes fit. If that could
    /// never be enough it keeps them, and gives false.
    fn make_room(&self, wanted: u64) -> io::Result<bool> {
        let (mut in_use, mut spare) = (0, Vec::new());
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            let Ok(metadata) = path.metadata() else { continue };
            match path.extension().and_then(|extension| extension.to_str()) {
                Some(UNFINISHED) if File::open(&path).is_ok_and(|file| file.try_lock().is_ok()) => remove(&path),
                Some(FINISHED) if !self.is_mapped(&path) => spare.push((metadata.modified()?, metadata.len(), path)),
                Some(UNFINISHED | FINISHED) => in_use += metadata.len(),
                _ => {}
            }
        }
        let Some(mut room) = self.limit_bytes.checked_sub(in_use + wanted) else { return Ok(false) };
        spare.sort();
        for (_, len, path) in spare.iter().rev() {
            match room.checked_sub(*len) {
                Some(left) => room = left,
                None => remove(path),
            }
        }
        Ok(true)
    }

    fn is_mapped(&self, path: &Path) -> bool {
        let key = path.file_stem().and_then(|stem| stem.to_str()).unwrap_or_default();
        self.slots.lock().get(key).is_some_and(is_in_use)
    }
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

    use super::*;
    use crate::error::Error;
    use crate::memory::Ledger;

    const LEN: usize = 1000;
    const FILE_BYTES: u64 = (LEN + CHECKSUM_BYTES) as u64;

    fn open(folder: &Path, files: u64) -> WeightCache {
        WeightCache::open(folder, files * FILE_BYTES).unwrap()
    }

    fn room() -> Charge {
        Ledger::of(LEN).record(LEN)
    }

    fn get(cache: &WeightCache, key: &str) -> Option<Bytes> {
        cache.get(key, LEN, || Ok(room())).unwrap()
    }

    fn pack(cache: &WeightCache, key: &str) -> Bytes {
        let fill = |into: &mut [u8]| {
            into.fill(key.as_bytes()[0]);
            Ok(())
        };
        cache.get_or_pack(key, LEN, room(), fill).unwrap()
    }

    fn files(folder: &Path) -> Vec<String> {
        let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<String> = names.collect();
        names.sort();
        names
    }

    #[test]
    fn equal_weights_are_mapped_and_counted_once() {
        let folder = tempfile::tempdir().unwrap();
        let cache = open(folder.path(), 9);
        pack(&cache, "a");
        let ledger = Ledger::of(9 * LEN);
        let counted = || cache.get("a", LEN, || Ok(ledger.record(LEN))).unwrap().unwrap();
        let held = [counted(), pack(&cache, "a"), counted()];
        assert!(held.iter().all(|each| each.as_ptr() == held[0].as_ptr()));
        assert_eq!(ledger.used(), LEN);
        drop(held);
        assert_eq!(ledger.used(), 0);
        assert_eq!(get(&open(folder.path(), 9), "a").unwrap(), [b'a'; LEN][..]);
    }

    #[test]
    fn a_damaged_short_or_misnamed_file_is_not_trusted() {
        let folder = tempfile::tempdir().unwrap();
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
        let folder = tempfile::tempdir().unwrap();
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
    fn unfinished_files_do_not_stay() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("left-by-a-kill.packing"), "half").unwrap();
        assert!(open(folder.path(), 9).get_or_pack("a", LEN, room(), |_| Err(Error::invalid("no"))).is_err());
        assert_eq!(files(folder.path()), [""; 0]);
    }
}
