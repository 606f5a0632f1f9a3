//! `weftlink lock`, `weftlink bench rpc` and `weftlink bench lock`.

use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::json;
use tempfile::TempDir;

use crate::bench::document;
use crate::launcher::{Launcher, weftlink};
use crate::printed::{Printed, fails, succeeds};

const SECRET: (&str, &str) = ("WEFTLINK_SECRET", "the secret of these tests");

struct Server {
    process: Launcher,
    address: String,
    folder: TempDir,
}

impl Server {
    fn start() -> Self {
        let folder = TempDir::new().unwrap();
        let process = Launcher::start(&mut Self::command(&folder));
        let address = process.lines(1)[0].strip_prefix("Listening at ").unwrap().to_owned();
        Self { process, address, folder }
    }

    fn command(folder: &TempDir) -> Command {
        let mut command = weftlink("lock serve --listen 127.0.0.1:0 --state-file state");
        command.current_dir(folder).envs([SECRET]);
        command
    }

    fn run(&self, arguments: &str, script: &str) -> Command {
        let mut command = weftlink(&format!("lock run {arguments} -- sh -c"));
        command.arg(script).current_dir(&self.folder);
        command.envs([SECRET, ("WEFTLINK_LOCK_SERVER", &self.address)]);
        command
    }

    /// Its command has started, and so has a child of that.
    fn hold(&self, arguments: &str, first: &str) -> Launcher {
        let script = format!("{first}; sleep 600 & echo held; wait");
        let holder = Launcher::start(&mut self.run(arguments, &script));
        assert_eq!(holder.lines(1), ["held"]);
        holder
    }
}

#[test]
fn commands_take_turns_and_get_growing_tokens() {
    let server = Server::start();
    let script = "mkdir inside && echo $WEFTLINK_LOCK_TOKEN >>tokens && sleep 0.05 && rmdir inside";
    let all = [(); 4].map(|()| Launcher::start(&mut server.run("--fair job", script)));
    assert_eq!(all.map(|launcher| launcher.finish().code), [Some(0); 4]);
    let tokens = std::fs::read_to_string(server.folder.path().join("tokens")).unwrap();
    let tokens = Vec::from_iter(tokens.lines().map(|line| line.parse::<u64>().unwrap()));
    assert!(tokens.len() == 4 && tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
    assert_eq!(Printed::by(&mut server.run("job", "exit 7")).code, Some(7));
    succeeds(&mut server.run("--lease 2s job", "sleep 2.5"));
}

#[test]
fn a_held_lock_is_refused_or_shared_and_a_signal_reaches_its_command() {
    let server = Server::start();
    let holder = server.hold("-s job", "trap 'kill $!; exit 3' TERM");
    fails(&mut server.run("-n job", "true"), 75, "\"job\" was not free");
    fails(&mut server.run("-w 50ms job", "true"), 75, "within 50ms");
    succeeds(&mut server.run("-n --shared job", "true"));
    holder.signal(Signal::SIGTERM);
    assert_eq!(holder.finish().code, Some(3));
    succeeds(&mut server.run("-n job", "true"));

    server.process.signal(Signal::SIGTERM);
    assert_eq!(server.process.finish().code, Some(0));
}

#[test]
fn a_command_and_its_children_end_with_the_lease() {
    let server = Server::start();
    let holder = server.hold("--lease 2s job", "trap '' TERM");
    server.process.signal(Signal::SIGSTOP);
    let outcome = holder.finish();
    assert!(outcome.code == Some(75) && outcome.stderr.contains("is being lost"), "{outcome:?}");
}

#[test]
fn bad_arguments_name_their_cause() {
    let server = Server::start();
    fails(&mut server.run("--lease 2min job", "true"), 1, "to 60s");
    fails(&mut server.run("--lease soon job", "true"), 2, "such as 500ms");
    fails(server.run("job", "true").env(SECRET.0, "another secret altogether"), 1, "not ours");
    let absent = format!("lock run --server {} job -- ./absent", server.address);
    fails(weftlink(&absent).envs([SECRET]), 127, "cannot start");
    fails(&mut Server::command(&server.folder), 1, "another lock server is using");
    fails(&mut weftlink("lock serve --shard 3/2"), 2, "such as 2/3");
    fails(&mut weftlink("lock serve --listen 127.0.0.1:0"), 1, "give --state-file");
    fails(&mut weftlink("bench rpc -n 1"), 1, "give it 2 ranks");
}

#[test]
fn the_benchmarks_check_every_case() {
    for (name, backend) in [("rpc", "shm"), ("lock", "tcp")] {
        let report = document(&mut weftlink(&format!("bench {name} --backend {backend} --json")));
        assert_eq!((&report["benchmark"], &report["backends"]), (&json!(name), &json!([backend])));
        let rows = report["results"].as_array().unwrap();
        let is_sound =
            |row: &serde_json::Value| row["wrong"] == 0 && row["time_us"].as_f64() > Some(0.0);
        assert!(rows.len() == 5 && rows.iter().all(is_sound), "{report}");
    }
}
