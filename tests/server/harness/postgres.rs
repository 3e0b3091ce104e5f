//! A Postgres of a test's own, to crash, reconfigure or put behind PgBouncer.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use super::database::execute;
use super::{Database, eventually, provided};

pub struct Postgres {
    pub url: String,
    folder: TempDir,
    poolers: Vec<Child>,
}

fn script(verb: &str, folder: &Path) -> Command {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/postgres"));
    command.arg(verb).arg(folder).stderr(Stdio::inherit());
    command
}

impl Postgres {
    pub fn start() -> Option<Self> {
        // Postgres is installed once the shared one runs.
        provided("TEST_POSTGRES_URL")?;
        let folder = tempfile::tempdir_in("/tmp").unwrap();
        let mut postgres = Self { url: String::new(), folder, poolers: Vec::new() };
        postgres.url = postgres.run("create").trim().into();
        Some(postgres)
    }

    fn run(&self, verb: &str) -> String {
        let output = script(verb, self.folder.path()).output().unwrap();
        assert!(output.status.success(), "tests/postgres {verb}");
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn database(&self) -> Database {
        Database::postgres_at(self.url.clone())
    }

    pub fn crash_and_start(&self) {
        self.run("crash");
        self.run("start");
    }

    /// These take effect at the next start.
    pub fn configure(&self, settings: &[&str]) {
        settings.iter().for_each(|setting| execute(&self.url, &format!("ALTER SYSTEM SET {setting}")));
    }

    /// Puts a file in its data folder, for it alone to read.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let data = self.folder.path().join("data");
        let (path, about) = (data.join(name), fs::metadata(&data).unwrap());
        fs::write(&path, content).unwrap();
        fs::set_permissions(&path, fs::metadata(data.join("PG_VERSION")).unwrap().permissions()).unwrap();
        chown(&path, Some(about.uid()), None).unwrap();
    }

    /// The same database, through a new PgBouncer.
    pub fn pooled(&mut self, database: &Database, settings: &[&str]) -> Database {
        let Database::Postgres { name, .. } = database else { panic!("SQLite has no pooler") };
        let mut pooler = script("pool", self.folder.path()).args(settings).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(pooler.stdout.take().unwrap());
        self.poolers.push(pooler);
        let server_url = output.lines().next().expect("PgBouncer is installed").unwrap();
        let address = server_url.split(['@', '/']).nth(3).unwrap();
        eventually("PgBouncer listens", || TcpStream::connect(address).is_ok());
        Database::Postgres { server_url, name: name.clone() }
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        for pooler in &mut self.poolers {
            let _ = pooler.kill().and_then(|()| pooler.wait());
        }
        let _ = script("remove", self.folder.path()).status();
    }
}
