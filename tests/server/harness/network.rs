//! Hosts with addresses of their own, in network namespaces that have no name and end with the test.

use std::fs::File;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::{io, thread};

pub struct Namespace(File);

impl Namespace {
    /// Fails without the privilege.
    fn new() -> io::Result<Self> {
        let make = || {
            // SAFETY: unshare has no preconditions, and affects only this thread, which is about to end.
            match unsafe { libc::unshare(libc::CLONE_NEWNET) } {
                0 => File::open("/proc/thread-self/ns/net").map(Self),
                _ => Err(io::Error::last_os_error()),
            }
        };
        thread::spawn(make).join().unwrap()
    }

    /// The sockets and processes that `work` makes are in the namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            // SAFETY: the descriptor is open, and setns affects only this thread.
            assert_eq!(unsafe { libc::setns(self.0.as_raw_fd(), libc::CLONE_NEWNET) }, 0);
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn ip(&self, arguments: &str) -> io::Result<()> {
        let output = self.enter(|| Command::new("ip").args(arguments.split(' ')).output())?;
        let failure = || io::Error::other(format!("ip {arguments}: {}", String::from_utf8_lossy(&output.stderr)));
        output.status.success().then_some(()).ok_or_else(failure)
    }

    /// Makes a service on the test's own loopback appear at the same address in here.
    fn forward(&self, address: &str) -> io::Result<()> {
        let (listener, address) = (self.enter(|| TcpListener::bind(address))?, address.to_owned());
        let carry = |mut from: TcpStream, mut to: TcpStream| {
            thread::spawn(move || {
                to.set_nodelay(true).and_then(|()| io::copy(&mut from, &mut to)).and(to.shutdown(Shutdown::Both))
            })
        };
        thread::spawn(move || {
            for near in listener.incoming() {
                let (near, far) = (near?, TcpStream::connect(&address)?);
                carry(near.try_clone()?, far.try_clone()?);
                carry(far, near);
            }
            io::Result::Ok(())
        });
        Ok(())
    }
}

/// Hosts on one switch. Each reaches the database by another way.
pub struct Network {
    switch: Namespace,
    pub hosts: Vec<Namespace>,
}

impl Network {
    pub fn new(hosts: usize, database: &str) -> io::Result<Self> {
        let switch = Namespace::new()?;
        switch.ip("link add switch up type bridge")?;
        let host = |index| {
            let host = Namespace::new()?;
            let path = format!("/proc/{}/fd/{}", std::process::id(), host.0.as_raw_fd());
            switch.ip(&format!("link add port{index} master switch up type veth peer name eth0 netns {path}"))?;
            host.ip(&format!("address add {}/24 dev eth0", Self::address(index)))?;
            host.ip("link set eth0 up").and(host.ip("link set lo up"))?;
            host.forward(database).map(|()| host)
        };
        Ok(Self { hosts: (0..hosts).map(host).collect::<io::Result<_>>()?, switch })
    }

    pub fn address(host: usize) -> String {
        format!("192.0.2.{}", host + 1)
    }

    /// While a host is off the switch, its packets vanish and nobody is told.
    pub fn set_connected(&self, host: usize, is_connected: bool) {
        let master = if is_connected { "master switch" } else { "nomaster" };
        self.switch.ip(&format!("link set port{host} {master}")).unwrap();
    }
}
