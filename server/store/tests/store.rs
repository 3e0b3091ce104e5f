//! One suite, run on SQLite and on Postgres.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use millrace_store::*;
use sqlx::{AnyConnection, AssertSqlSafe, Connection};
use tokio::task::JoinSet;

const BUILD: &str = "this build";
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// An empty database, with a way in that goes round the store.
struct Database {
    location: Location,
    url: String,
    _folder: Option<tempfile::TempDir>,
}

impl Database {
    fn sqlite() -> Self {
        let folder = tempfile::Builder::new().prefix("an odd é name").tempdir().unwrap();
        let path = folder.path().join("store.db");
        Self { url: format!("sqlite:{}", path.display()), location: Location::Sqlite(path), _folder: Some(folder) }
    }

    async fn postgres() -> Option<Self> {
        let server = millrace_needs::postgres()?;
        sqlx::any::install_default_drivers();
        let name = format!("test_{:016x}", fastrand::u64(..));
        let mut connection = AnyConnection::connect(&server).await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(format!("CREATE DATABASE {name}"))).execute(&mut connection).await.unwrap();
        let mut url = url::Url::parse(&server).unwrap();
        url.set_path(&name);
        Some(Self { location: Location::postgres(url.as_str()).unwrap(), url: url.into(), _folder: None })
    }

    async fn open(&self) -> Store {
        Store::open(&self.location).await.unwrap()
    }

    async fn execute(&self, sql: &'static str) -> sqlx::Result<()> {
        sqlx::raw_sql(sql).execute(&mut AnyConnection::connect(&self.url).await?).await.map(drop)
    }

    async fn rows(&self, table: &str) -> i64 {
        let count = sqlx::query_scalar(AssertSqlSafe(format!("SELECT COUNT(*) FROM {table}")));
        count.fetch_one(&mut AnyConnection::connect(&self.url).await.unwrap()).await.unwrap()
    }
}

macro_rules! on_both_databases {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test(flavor = "multi_thread")]
            async fn sqlite() {
                super::$test(super::Database::sqlite()).await;
            }

            #[tokio::test(flavor = "multi_thread")]
            async fn postgres() {
                if let Some(database) = super::Database::postgres().await {
                    super::$test(database).await;
                }
            }
        }
    )*};
}

on_both_databases!(
    a_version_comes_back_as_it_went,
    numbers_rise_and_are_never_reused,
    an_existing_version_stands_in_for_its_duplicate,
    racing_replicas_migrate_once_and_take_a_number_each,
    a_follower_gets_only_what_changed,
    a_follower_gets_everything_once_the_database_is_restored,
    a_follower_misses_nothing_that_an_earlier_release_writes,
    traffic_weights_guard_the_versions_that_they_name,
    pins_come_back_and_guard_the_versions_that_they_name,
    of_an_upload_and_its_callee_s_deletion_only_one_succeeds,
    keys_reach_a_follower_only_when_they_change,
    a_newer_schema_is_refused,
    a_blob_goes_with_its_last_version,
    an_abandoned_upload_is_invisible_and_goes_at_once_or_when_its_lease_ends,
    collection_never_takes_a_blob_from_an_upload,
    a_damaged_blob_never_reads_as_complete_until_an_upload_repairs_it,
    plans_last_while_they_can_be_used,
);

fn version(model: &str, program: &[u8], files: &[(&str, &[u8])]) -> NewVersion {
    let all = files.iter().map(|(_, bytes)| *bytes).chain([program]);
    NewVersion {
        model: model.into(),
        content: Content {
            program: Blob::of(program),
            files: files.iter().map(|(name, bytes)| (name.to_string(), Blob::of(bytes))).collect(),
        },
        bytes: all.map(|bytes| (Digest::of(bytes), Bytes::copy_from_slice(bytes))).collect(),
        settings: "{}".into(),
        signature: "{}".into(),
        calls: BTreeSet::new(),
        plans: Vec::new(),
        duplicates: Duplicates::Newest,
    }
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

async fn publish(store: &Store, new: NewVersion) -> (u64, bool) {
    let published = store.publish(&new).await.unwrap();
    (published.version, published.is_new)
}

async fn read(store: &Store, blob: &Blob) -> Result<Vec<u8>> {
    let (mut reader, mut bytes) = (store.read_blob(blob), Vec::new());
    while let Some(chunk) = reader.next_chunk().await? {
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

async fn collect(store: &Store, after: Duration) -> Collected {
    store.collect_garbage(SystemTime::now() + after, BUILD).await.unwrap()
}

fn numbers(changes: &Changes) -> Vec<(&str, Vec<u64>)> {
    let numbers = |model: &ModelRecord| model.versions.iter().map(|each| each.version).collect();
    changes.models.iter().map(|model| (model.name.as_str(), numbers(model))).collect()
}

async fn a_version_comes_back_as_it_went(database: Database) {
    let (store, program) = (database.open().await, noise((9 << 20) + 17));
    let mut new = version("m", &program, &[("'; DROP TABLE blobs; --", b"one"), ("é/$1", b"one"), ("empty", b"")]);
    new.settings = r#"{"order":"memory"}"#.into();
    let published = store.publish(&new).await.unwrap();
    store.close().await;

    let store = database.open().await;
    let record = VersionRecord {
        version: 1,
        content: new.content.clone(),
        settings: new.settings,
        signature: new.signature,
        calls: new.calls,
        created_at: published.created_at,
    };
    let models = store.changes_since(0).await.unwrap().models;
    assert_eq!(models, [ModelRecord { name: "m".into(), versions: vec![record], weights: TrafficShares::new() }]);
    for blob in new.content.blobs() {
        assert!(read(&store, blob).await.unwrap() == new.bytes[&blob.digest]);
    }
    assert_eq!(database.rows("blobs").await, 3, "equal files are stored once");
}

async fn numbers_rise_and_are_never_reused(database: Database) {
    let store = database.open().await;
    assert_eq!(publish(&store, version("m", b"a", &[])).await, (1, true));
    assert_eq!(publish(&store, version("m", b"b", &[])).await, (2, true));
    assert_eq!(publish(&store, version("M", b"a", &[])).await, (1, true));
    assert!(store.delete_version("m", 2).await.unwrap());
    assert!(!store.delete_version("m", 2).await.unwrap());
    assert!(!store.delete_version("m", u64::MAX).await.unwrap());
    assert!(store.delete_model("m").await.unwrap());
    assert!(!store.delete_model("m").await.unwrap());
    assert_eq!(publish(&store, version("m", b"a", &[])).await, (3, true));
}

async fn an_existing_version_stands_in_for_its_duplicate(database: Database) {
    let store = database.open().await;
    let first = || version("m", b"a", &[("w", b"1")]);
    assert_eq!(publish(&store, first()).await, (1, true));
    assert_eq!(publish(&store, first()).await, (1, false));
    assert_eq!(publish(&store, NewVersion { settings: "other".into(), ..first() }).await, (2, true));
    assert_eq!(publish(&store, version("m", b"a", &[("w", b"2")])).await, (3, true));
    assert_eq!(publish(&store, version("m", b"a", &[("v", b"2")])).await, (4, true));
    assert_eq!(publish(&store, NewVersion { bytes: HashMap::new(), ..first() }).await, (5, true));
}

async fn racing_replicas_migrate_once_and_take_a_number_each(database: Database) {
    let mut replicas = JoinSet::new();
    for replica in 0..6u8 {
        let location = database.location.clone();
        replicas.spawn(async move {
            let store = Store::open(&location).await.unwrap();
            publish(&store, version("m", &[replica], &[("shared", &noise(3 << 20))])).await.0
        });
    }
    let mut taken = replicas.join_all().await;
    taken.sort();
    assert_eq!(taken, [1, 2, 3, 4, 5, 6]);
    collect(&database.open().await, Duration::ZERO).await;
    assert_eq!(database.rows("blobs").await, 7, "the losers' copies of the shared file are gone");
}

async fn a_follower_gets_only_what_changed(database: Database) {
    let (writer, follower) = (database.open().await, database.open().await);
    publish(&writer, version("a", b"1", &[])).await;
    publish(&writer, version("b", b"1", &[])).await;
    let first = follower.changes_since(0).await.unwrap();
    assert_eq!(numbers(&first), [("a", vec![1]), ("b", vec![1])]);
    assert_eq!(follower.changes_since(first.revision).await.unwrap().models, []);

    publish(&writer, version("b", b"2", &[])).await;
    let second = follower.changes_since(first.revision).await.unwrap();
    assert_eq!((numbers(&second), second.is_complete), (vec![("b", vec![1, 2])], false));

    writer.delete_model("a").await.unwrap();
    assert_eq!(numbers(&follower.changes_since(second.revision).await.unwrap()), [("a", vec![])]);

    let after_a_restore = follower.changes_since(1000).await.unwrap();
    assert!(after_a_restore.is_complete);
    assert_eq!(numbers(&after_a_restore), [("a", vec![]), ("b", vec![1, 2])]);
}

async fn a_follower_gets_everything_once_the_database_is_restored(database: Database) {
    let (writer, follower) = (database.open().await, database.open().await);
    publish(&writer, version("kept", b"1", &[])).await;
    // The revision comes back to below what the follower saw, to the same, and to above it.
    for changes_since_the_restore in 0..3 {
        publish(&writer, version("lost", b"1", &[])).await;
        let seen = follower.changes_since(0).await.unwrap().revision;
        let restore = "DELETE FROM versions WHERE model = 'lost'; DELETE FROM models WHERE name = 'lost';
                       UPDATE catalog SET revision = revision - 1;
                       DELETE FROM revision_stamps WHERE revision > (SELECT revision FROM catalog)";
        database.execute(restore).await.unwrap();
        for _ in 0..changes_since_the_restore {
            writer.set_traffic("kept", &TrafficShares::new()).await.unwrap();
        }
        let changes = follower.changes_since(seen).await.unwrap();
        assert!(changes.is_complete && changes.keys.is_some(), "{changes_since_the_restore}");
        assert_eq!(numbers(&changes), [("kept", vec![1])]);
        assert!(!follower.changes_since(changes.revision).await.unwrap().is_complete);
    }
}

async fn a_follower_misses_nothing_that_an_earlier_release_writes(database: Database) {
    let store = database.open().await;
    for program in [b"1", b"2", b"3"] {
        publish(&store, version("m", program, &[])).await;
    }
    let mut seen = store.changes_since(0).await.unwrap().revision;
    for left in [vec![1, 2], vec![1]] {
        let unstamped = "UPDATE catalog SET revision = revision + 1;
                         DELETE FROM versions WHERE version = (SELECT MAX(version) FROM versions);
                         UPDATE models SET revision = (SELECT revision FROM catalog)";
        database.execute(unstamped).await.unwrap();
        let changes = store.changes_since(seen).await.unwrap();
        assert_eq!(numbers(&changes), [("m", left)]);
        seen = changes.revision;
        assert_eq!(store.changes_since(seen).await.unwrap().models, []);
    }
}

async fn traffic_weights_guard_the_versions_that_they_name(database: Database) {
    let store = database.open().await;
    let weights = TrafficShares::from([(1, u32::MAX), (2, 0)]);
    assert!(!store.set_traffic("m", &weights).await.unwrap());
    publish(&store, version("m", b"1", &[("a", b"a"), ("b", b"b")])).await;
    assert!(matches!(store.set_traffic("m", &weights).await, Err(Error::NoSuchVersion(2))));
    publish(&store, version("m", b"2", &[])).await;
    let seen = store.changes_since(0).await.unwrap().revision;
    assert!(store.set_traffic("m", &weights).await.unwrap());
    assert_eq!(store.changes_since(seen).await.unwrap().models[0].weights, weights);

    assert!(matches!(store.delete_version("m", 2).await, Err(Error::HasTraffic(2))));
    assert!(store.delete_model("m").await.unwrap());
    assert_eq!(database.rows("traffic").await, 0);
}

fn pins(pins: &[(&str, u64)]) -> BTreeSet<Pin> {
    pins.iter().map(|&(model, version)| Pin { model: model.into(), version }).collect()
}

fn caller(model: &str, calls: &[(&str, u64)]) -> NewVersion {
    NewVersion { calls: pins(calls), ..version(model, b"calls", &[("one", b"1"), ("two", b"2")]) }
}

async fn pins_come_back_and_guard_the_versions_that_they_name(database: Database) {
    let store = database.open().await;
    for (model, program) in [("a", b"1"), ("a", b"2"), ("a", b"3"), ("b.c", b"4")] {
        publish(&store, version(model, program, &[])).await;
    }
    let (first, moved) = ([("a", 1), ("b.c", 1)], [("a", 2), ("b.c", 1)]);
    assert_eq!(publish(&store, caller("p", &first)).await, (1, true));
    assert_eq!(publish(&store, caller("p", &first)).await, (1, false));
    assert_eq!(publish(&store, caller("p", &moved)).await, (2, true));
    assert_eq!(
        publish(&store, NewVersion { duplicates: Duplicates::Numbered(1), ..caller("p", &moved) }).await,
        (1, false)
    );
    let models = store.changes_since(0).await.unwrap().models;
    assert_eq!(Vec::from_iter(models[2].versions.iter().map(|it| it.calls.clone())), [pins(&first), pins(&moved)]);
    assert!(models[0].versions.iter().all(|it| it.calls.is_empty()));

    let callers = |outcome| match outcome {
        Err(Error::IsCalled(callers)) => callers,
        other => panic!("{other:?}"),
    };
    assert_eq!(callers(store.delete_version("a", 1).await), pins(&[("p", 1)]));
    assert_eq!(callers(store.delete_model("a").await), pins(&[("p", 1), ("p", 2)]));
    assert!(
        database.execute("DELETE FROM versions WHERE model = 'b.c'").await.is_err(),
        "the database guards them too"
    );
    assert!(store.delete_version("a", 3).await.unwrap());
    assert!(matches!(store.publish(&caller("q", &[("a", 3)])).await, Err(Error::CalleeGone(pin)) if pin.version == 3));

    assert!(store.delete_version("p", 1).await.unwrap() && store.delete_version("a", 1).await.unwrap());
    assert!(store.delete_model("p").await.unwrap() && store.delete_model("a").await.unwrap());
    assert_eq!((database.rows("calls").await, database.rows("versions").await), (0, 1));
}

async fn of_an_upload_and_its_callee_s_deletion_only_one_succeeds(database: Database) {
    let (one, other) = (database.open().await, database.open().await);
    for round in 0..10 {
        let callee = format!("m{round}");
        publish(&one, version(&callee, b"callee", &[])).await;
        let new = caller("p", &[(&callee, 1)]);
        let delete = async {
            tokio::time::sleep(Duration::from_millis(round * round)).await;
            other.delete_model(&callee).await
        };
        match tokio::join!(one.publish(&new), delete) {
            (Ok(_), Err(Error::IsCalled(_))) | (Err(Error::CalleeGone(_)), Ok(true)) => {}
            outcomes => panic!("{outcomes:?}"),
        }
    }
}

async fn keys_reach_a_follower_only_when_they_change(database: Database) {
    let store = database.open().await;
    let [id, name, role, models] = ["id", "'; --", "infer", r#"["*"]"#].map(String::from);
    let key = KeyRecord {
        id,
        name,
        role,
        models,
        hash: vec![0, 255],
        created_at: 1,
        expires_at: Some(1 << 42),
        limits: "{}".into(),
    };
    publish(&store, version("m", b"1", &[])).await;
    store.add_key(&key).await.unwrap();
    assert_eq!(store.changes_since(1).await.unwrap().keys, Some(vec![key]));
    publish(&store, version("m", b"2", &[])).await;
    assert_eq!(store.changes_since(2).await.unwrap().keys, None);
    assert!(store.delete_key("id").await.unwrap());
    assert_eq!(store.changes_since(3).await.unwrap().keys, Some(vec![]));
    assert!(!store.delete_key("id").await.unwrap());
}

async fn a_newer_schema_is_refused(database: Database) {
    database.open().await.close().await;
    let future = "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time)
                  SELECT 9999, 'future', success, checksum, 0 FROM _sqlx_migrations WHERE version = 1";
    database.execute(future).await.unwrap();
    assert!(matches!(Store::open(&database.location).await, Err(Error::SchemaTooNew(9999))));
}

async fn a_blob_goes_with_its_last_version(database: Database) {
    let (store, shared) = (database.open().await, noise(40 << 20));
    publish(&store, version("a", &shared, &[("own", b"own")])).await;
    publish(&store, version("b", b"b", &[("shared", &shared)])).await;
    assert!(database.execute("UPDATE blobs SET state = 'dropped', digest = NULL").await.is_err());

    store.delete_model("a").await.unwrap();
    assert_eq!(collect(&store, Duration::ZERO).await.blobs, 1);
    assert!(read(&store, &Blob::of(&shared)).await.unwrap() == shared);
    assert!(matches!(read(&store, &Blob::of(b"own")).await, Err(Error::BlobGone(_))));

    store.delete_model("b").await.unwrap();
    assert_eq!(collect(&store, Duration::ZERO).await.blobs, 2);
    assert_eq!((database.rows("blobs").await, database.rows("blob_chunks").await), (0, 0));
    if let Location::Sqlite(path) = &database.location {
        assert!(path.metadata().unwrap().len() < 2 << 20, "the file shrinks");
    }
}

async fn an_abandoned_upload_is_invisible_and_goes_at_once_or_when_its_lease_ends(database: Database) {
    let store = database.open().await;
    let mut new = version("m", b"program", &[("never sent", b"file")]);
    new.bytes.remove(&Digest::of(b"file"));
    assert!(matches!(store.publish(&new).await, Err(Error::BlobGone(_))));
    let half_staged = "INSERT INTO blobs (id, state, size_bytes, leased_until)
                       SELECT 'half', 'staging', 99, leased_until FROM blobs;
                       INSERT INTO blob_chunks SELECT 'half', 0, data FROM blob_chunks";
    database.execute(half_staged).await.unwrap();

    assert_eq!(store.changes_since(0).await.unwrap().models, []);
    assert_eq!(collect(&database.open().await, Duration::ZERO).await.blobs, 0, "another replica must wait");
    assert_eq!(collect(&store, Duration::ZERO).await.blobs, 1);
    assert_eq!(collect(&store, DAY).await.blobs, 1);
    assert_eq!(database.rows("blob_chunks").await, 0);
}

async fn collection_never_takes_a_blob_from_an_upload(database: Database) {
    let (store, collector) = (database.open().await, database.open().await);
    let program = noise(100_000);
    for _ in 0..20 {
        // The blob that the last turn left is garbage, and the collector races the upload for it.
        tokio::join!(publish(&store, version("m", &program, &[])), collect(&collector, Duration::ZERO));
        assert!(read(&store, &Blob::of(&program)).await.unwrap() == program);
        store.delete_model("m").await.unwrap();
    }
}

async fn a_damaged_blob_never_reads_as_complete_until_an_upload_repairs_it(database: Database) {
    let (store, program) = (database.open().await, noise(9 << 20));
    let (new, blob) = (|| version("m", &program, &[]), Blob::of(&program));
    publish(&store, new()).await;
    for damage in [
        "UPDATE blob_chunks SET data = (SELECT data FROM blob_chunks WHERE start_byte = 0)",
        "UPDATE blob_chunks SET data = substr(data, 1, 100) WHERE start_byte = 8388608",
        "DELETE FROM blob_chunks WHERE start_byte > 0",
    ] {
        database.execute(damage).await.unwrap();
        assert!(matches!(read(&store, &blob).await, Err(Error::BlobDamaged(_))), "{damage}");
        let without_bytes = NewVersion { bytes: HashMap::new(), ..new() };
        assert!(matches!(store.publish(&without_bytes).await, Err(Error::BlobDamaged(_))), "{damage}");
        tokio::join!(publish(&store, new()), publish(&store, new()));
        assert!(read(&store, &blob).await.unwrap() == program, "{damage}");
    }
}

async fn plans_last_while_they_can_be_used(database: Database) {
    let (store, mut new) = (database.open().await, version("m", b"a", &[]));
    let content = new.content.digest();
    let plan = |key: &str, build: &str, data: &[u8]| StoredPlan {
        key: key.into(),
        content: content.clone(),
        compiler_build: build.into(),
        data: data.into(),
    };
    new.plans = vec![plan("ours", BUILD, b"first")];
    publish(&store, new).await;
    assert_eq!(store.plan("ours").await.unwrap().unwrap(), b"first");
    store.put_plan(&plan("ours", BUILD, b"second")).await.unwrap();
    store.put_plan(&plan("theirs", "another build", b"old")).await.unwrap();

    assert_eq!(collect(&store, DAY).await.plans, 0);
    assert_eq!(collect(&store, 8 * DAY).await.plans, 1);
    assert_eq!(store.plan("theirs").await.unwrap(), None);
    assert_eq!(store.plan("ours").await.unwrap().unwrap(), b"second");
    store.delete_model("m").await.unwrap();
    assert_eq!(collect(&store, Duration::ZERO).await.plans, 1);
}

#[test]
fn the_content_digest_never_changes() {
    let content = Content { program: Blob::of(b"a"), files: BTreeMap::from([("w".into(), Blob::of(b"b"))]) };
    assert_eq!(content.digest().as_str(), "sha256:727fe911adc4c1be3d0ef8f5e3e2e376e3425e6d7b32120913ac4392ac2b5350");
}

#[test]
fn a_location_never_shows_its_password() {
    for url in [
        "postgres://me:hunter2@db.example:6543/models",
        "postgres://db.example/models?password=hunter2",
        "postgres://me:12/hunter2@db.example/models",
        "postgres://me:hunter2@db.example:port/models",
        "postgres:me:hunter2",
        "mysql://me:hunter2@db.example/models",
    ] {
        let shown = Location::postgres(url).map_or_else(|error| error.to_string(), |location| location.to_string());
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}

#[tokio::test]
async fn one_sidecar_leads_at_a_time_and_each_new_one_has_a_higher_term() {
    let Some(database) = Database::postgres().await else { return };
    let store = database.open().await;
    let sidecar = |incarnation: i64, address: i64| SidecarRecord {
        address: address.to_string(),
        incarnation,
        node: None,
        reach: 0,
    };
    let mut claims = JoinSet::new();
    for (store, number) in (0..8).map(|number| (store.clone(), number)) {
        claims.spawn(async move {
            Some((number, store.claim_leadership("c", &sidecar(number, number), DAY).await.unwrap()?))
        });
    }
    let [(winner, 1)] = claims.join_all().await.into_iter().flatten().collect::<Vec<_>>()[..] else {
        panic!("not one winner")
    };

    let claim = async |cluster, sidecar| store.claim_leadership(cluster, &sidecar, DAY).await.unwrap();
    assert_eq!(claim("another cluster", sidecar(9, 9)).await, Some(1));
    assert_eq!(claim("c", sidecar(winner, winner)).await, Some(1));
    assert_eq!(claim("c", sidecar(10, winner)).await, Some(2), "a restart");
    store.remove_sidecar("c", 10).await.unwrap();
    assert!(store.leader("c").await.unwrap().unwrap().millis_left < 0);
    assert_eq!([claim("c", sidecar(9, 9)).await, claim("c", sidecar(10, winner)).await], [Some(3), None]);
}

#[tokio::test]
async fn a_node_is_listed_with_its_sidecar_only_while_each_is_live() {
    let Some(database) = Database::postgres().await else { return };
    let store = database.open().await;
    for (id, node_life, sidecar_life) in [("a", DAY, DAY), ("b", DAY, Duration::ZERO), ("c", Duration::ZERO, DAY)] {
        store.renew_node(id, "[]", node_life).await.unwrap();
        let sidecar = SidecarRecord { address: format!("{id}:1"), incarnation: 1, node: Some(id.into()), reach: 0 };
        store.renew_sidecar("ours", &sidecar, sidecar_life).await.unwrap();
    }
    let sidecars =
        async |cluster| store.nodes(cluster).await.unwrap().into_iter().map(|it| it.sidecar).collect::<Vec<_>>();
    assert_eq!(sidecars(None).await, [Some("a:1".into()), None]);
    assert_eq!(sidecars(Some("theirs")).await, [None, None]);
    assert_eq!(store.sidecars("ours").await.unwrap().len(), 2);
}
