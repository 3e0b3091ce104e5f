//! The data folder is private, its database file is whole, and it can be backed up.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;
use sqlx::{AnyConnection, Connection};

use crate::harness::programs::{Dense, times};
use crate::harness::{Database, Server, Shell, eventually, refusal, say_skipped};

const ADMIN: [&str; 2] = ["--admin-key", "the-admin-key-of-this-test"];

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o7777
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_new_folder_is_private_and_an_open_one_becomes_so() {
    let mut server = Server::start(&[]);
    let folder = server.data_dir.clone();
    server.upload("m", times(2));
    assert_eq!(
        [mode(&folder), mode(&folder.join("millrace.db")), mode(&folder.join("millrace.db-wal"))],
        [0o700, 0o600, 0o600]
    );

    server.kill();
    set_mode(&folder, 0o755);
    names(&folder).iter().for_each(|name| set_mode(&folder.join(name), 0o755));
    server.restart();
    assert_eq!((mode(&folder), server.factor("m")), (0o700, 2.0));
    assert!(names(&folder).iter().all(|name| mode(&folder.join(name)) & 0o077 == 0));
}

#[test]
fn a_shared_folder_keeps_its_mode_and_shows_nothing_of_the_server_s() {
    let shared = tempfile::tempdir().unwrap();
    let (folder, notes) = (shared.path(), shared.path().join("notes.txt"));
    fs::write(&notes, "the team's").unwrap();
    set_mode(&notes, 0o664);
    set_mode(folder, 0o775);
    let open = || names(folder).into_iter().filter(|name| mode(&folder.join(name)) & 0o077 != 0).collect::<Vec<_>>();

    let mut server = Server::start_in(Some(folder), &[concat!(env!("CARGO_MANIFEST_DIR"), "/examples/digits.json")]);
    server.upload("m", Dense::new(64, 1).onnx());
    assert_eq!(open(), ["notes.txt"]);
    assert!(folder.join("huggingface").is_dir());

    server.kill();
    names(folder).iter().filter(|name| *name != "notes.txt").for_each(|name| set_mode(&folder.join(name), 0o755));
    server.restart();
    assert_eq!((open(), mode(folder), mode(&notes)), (vec!["notes.txt".to_owned()], 0o775, 0o664));
}

#[test]
fn another_user_s_volume_is_used_but_not_a_database_that_a_stranger_put_there() {
    let volume = tempfile::tempdir().unwrap();
    let (folder, database) = (volume.path(), volume.path().join("millrace.db"));
    set_mode(folder, 0o777);
    if chown(folder, Some(12345), None).is_err() {
        return say_skipped("only root can give a folder to another user");
    }
    Server::start_in(Some(folder), &[]).upload("m", times(2));
    assert_eq!([mode(folder), mode(&database), mode(&folder.join("cache"))], [0o777, 0o600, 0o700]);

    chown(&database, Some(23456), None).unwrap();
    assert!(refusal(&["--data-dir", folder.to_str().unwrap()]).contains("millrace.db there is another user's"));
}

/// Whether a copy of the database file alone gives this count.
fn copy_has(server: &Server, rows: i64, table: &str) -> bool {
    let copy = Database::sqlite();
    let Database::Sqlite(folder) = &copy else { unreachable!() };
    fs::copy(server.data_dir.join("millrace.db"), folder.path().join("millrace.db")).unwrap();
    // A copy that is made during a checkpoint may be unreadable.
    copy.try_rows(table).is_ok_and(|found| found == rows)
}

#[test]
fn accepted_changes_are_soon_in_the_database_file_itself() {
    let database = Database::sqlite();
    let server = database.serve_with(&ADMIN);
    server.upload("m", times(2));
    let key = server.post("/v1/keys", &[], json!({"name": "app", "role": "infer"}).to_string()).json(201);
    eventually("the file has both", || copy_has(&server, 1, "versions") && copy_has(&server, 1, "api_keys"));

    // A reader holds the revocation back, and no write comes after it has gone.
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let mut reader = runtime.block_on(AnyConnection::connect(&database.url())).unwrap();
    runtime.block_on(sqlx::raw_sql("BEGIN; SELECT id FROM api_keys").execute(&mut reader)).unwrap();
    server.delete("/v1/models/m");
    assert_eq!(server.delete(&format!("/v1/keys/{}", key["id"].as_str().unwrap())).status, 204);
    eventually("the program is collected", || server.log().contains("collected"));
    runtime.block_on(reader.close()).unwrap();
    eventually("the file has lost the key", || copy_has(&server, 0, "api_keys"));
}

fn shell_beside(server: &Server) -> Shell {
    let mut shell = Shell::of(server);
    shell.variables.push(("MILLRACE_DATA_DIR", server.data_dir.display().to_string()));
    shell
}

#[test]
fn a_backup_beside_a_busy_server_is_whole_and_private() {
    let server = Server::start(&[]);
    let (shell, dense, is_done) = (shell_beside(&server), Dense::new(600, 1), AtomicBool::new(false));
    server.upload("dense", dense.onnx());
    server.upload("m", times(1));
    server.upload("caller", crate::pipelines::chain(&["m"]));
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| {
            for factor in (2..200).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                server.upload("m", times(factor));
            }
        });
        let outcome = shell.run("backup it's?.db");
        is_done.store(true, Ordering::Relaxed);
        outcome
    });
    assert_eq!(outcome.status, Some(0), "{}", outcome.err);
    let backup = shell.folder.path().join("it's?.db");
    assert_eq!((names(shell.folder.path()).len(), mode(&backup)), (1, 0o600));

    let folder = tempfile::tempdir().unwrap();
    fs::copy(backup, folder.path().join("millrace.db")).unwrap();
    let restored = Server::start_in(Some(folder.path()), &[]);
    dense.assert_served(&restored, "dense", 1);
    let newest = restored.get("/v1/models/m").json(200)["versions"].as_array().unwrap().len();
    assert_eq!(["m", "caller"].map(|model| restored.factor(model)), [newest as f64, 1.0]);
    assert_eq!(restored.upload("m", times(1000)), newest as u64 + 1);
}

#[test]
fn a_backup_that_fails_says_why_and_leaves_nothing() {
    let mut server = Server::start(&[]);
    server.upload("m", Dense::new(600, 1).onnx());
    let shell = shell_beside(&server);
    let (folder, taken) = (shell.folder.path(), shell.write("taken.db", "precious"));
    symlink("nowhere", folder.join("link.db")).unwrap();
    shell.write("junk/millrace.db", "not a database, though it has the name of one");
    shell.write("empty/millrace.db", "");

    shell.fails("backup taken.db", "exists already");
    shell.fails("backup link.db", "exists already");
    shell.fails("backup absent/new.db", "absent/new.db");
    shell.fails("backup new.db --data-dir absent", "no store at");
    shell.fails("backup new.db --data-dir junk", "not a database");
    shell.fails("backup new.db --data-dir empty", "not a Millrace store");
    assert!(
        !shell.fails("backup new.db --database-url postgres://me:hunter2@127.0.0.1/db", "pg_dump").contains("hunter2")
    );

    // As on a full disk.
    let mut limited = std::process::Command::new("sh");
    shell.prepare(limited.args([
        "-c",
        r#"trap "" XFSZ; ulimit -f 200; exec "$0" backup new.db"#,
        env!("CARGO_BIN_EXE_millrace"),
    ]));
    assert_eq!(limited.output().unwrap().status.code(), Some(1));
    assert_eq!(names(folder), ["empty", "junk", "link.db", "taken.db"]);
    assert_eq!(fs::read(taken).unwrap(), b"precious");

    server.kill();
    shell.succeeds("backup new.db");
}
