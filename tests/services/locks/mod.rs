//! Locks and objects.

mod faults;
mod forms;
mod history;
pub(crate) mod roles;

use tempfile::TempDir;
use weftlink::lock::{Client, Options};

use crate::harness::{Fabric, Process, reserve_address};

/// Its lease outlasts any test.
const LONG: Options = Options::new().lease(std::time::Duration::from_secs(600));

/// A server that can be restarted.
struct Site {
    fabric: Fabric,
    address: String,
    shard: &'static str,
    folder: TempDir,
    server: Option<Process>,
    _reserved: socket2::Socket,
}

impl Site {
    fn start(fabric: Fabric) -> Self {
        Self::of_shard(fabric, "1/1")
    }

    fn of_shard(fabric: Fabric, shard: &'static str) -> Self {
        let ((_reserved, address), folder) = (reserve_address(), TempDir::new().unwrap());
        let mut site = Self { fabric, address, shard, folder, server: None, _reserved };
        site.restart();
        site
    }

    fn file(&self, name: &str) -> String {
        self.folder.path().join(name).to_str().unwrap().to_owned()
    }

    /// Kills the server if there is one. Gives the next one's recovery, in milliseconds.
    fn restart(&mut self) -> u64 {
        self.server = None;
        let role = ["locks", "server", &self.address, &self.file("state"), self.shard];
        let server = Process::start(self.fabric, &role);
        self.server.insert(server).hear().parse().unwrap()
    }

    fn client(&self) -> Client {
        self.fabric.client().lock_client(&self.address).unwrap()
    }

    fn process(&self, role: &str, argument: &str) -> Process {
        Process::start(self.fabric, &["locks", role, &self.address, argument])
    }
}
