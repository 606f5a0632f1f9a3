//! `weftlink offload serve` and `weftlink bench overlap`.

use std::net::TcpListener;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use weftlink::{Builder, Op, Reach, SharedBuffer};

use crate::bench::document;
use crate::launcher::{Launcher, PATIENCE, weftlink};
use crate::printed::{fails, succeeds};

const SECRET: &str = "sixteen characters or more";

fn serve(options: &str) -> (Launcher, String) {
    let mut command = weftlink(&format!("offload serve --listen 127.0.0.1:0 {options}"));
    let server =
        Launcher::start(command.env("WEFTLINK_SECRET", SECRET).env("WEFTLINK_LTTNG", "off"));
    let socket = server.lines(1)[0].strip_prefix("Listening at ").unwrap().to_owned();
    (server, socket)
}

/// A job of two threads.
fn run_job(socket: &str, len: usize) {
    let builder =
        Builder::new().secret(SECRET).timeout(PATIENCE).setting("WEFTLINK_FLIGHT_DIR", "off");
    let id = builder.make_id(Reach::ThisHost).unwrap();
    let rank = |rank: usize| {
        let world = builder.clone().init_from_id(&id, rank, 2).unwrap();
        let mut sums = SharedBuffer::<u64>::zeroed(len).unwrap();
        sums.fill(rank as u64 + 1);
        builder
            .clone()
            .offload(&world, socket)
            .unwrap()
            .allreduce_in_place(&mut sums, Op::Sum)
            .unwrap();
        assert!(sums.iter().all(|&sum| sum == 3));
    };
    std::thread::scope(|threads| {
        threads.spawn(|| rank(1));
        rank(0);
    });
}

/// Its descriptors, mappings and private kibibytes, once it has no client.
fn footprint(server: &Launcher) -> [usize; 3] {
    let (folder, began) = (format!("/proc/{}", server.id()), Instant::now());
    let entries = |name| std::fs::read_dir(format!("{folder}/{name}")).unwrap();
    let read = |name: &str| std::fs::read_to_string(format!("{folder}/{name}")).unwrap_or_default();
    let is_proxy = |thread: std::io::Result<std::fs::DirEntry>| {
        read(&format!("task/{}/comm", thread.unwrap().file_name().display())).contains("proxy")
    };
    while entries("task").any(is_proxy) {
        assert!(began.elapsed() < 2 * PATIENCE, "a proxy has outlived its client");
        std::thread::sleep(Duration::from_millis(10));
    }
    // The door notices the last client's end within a sleep of its own.
    std::thread::sleep(Duration::from_millis(200));
    let status = read("status");
    let private = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    let private = private.trim_matches(|it: char| !it.is_ascii_digit()).parse().unwrap();
    [entries("fd").count(), read("maps").matches("memfd").count(), private]
}

#[test]
fn many_jobs_and_killed_clients_leave_the_server_as_it_was() {
    let is_long = std::env::var("WEFTLINK_TEST_LONG").is_ok_and(|it| !it.is_empty() && it != "0");
    let (server, socket) = serve("--max-queue 4 --lazy-unpinning Off");
    let mut footprints = Vec::new();
    for jobs in if is_long { [1000, 9000] } else { [50, 100] } {
        for job in 0..jobs {
            if job % 50 > 0 {
                run_job(&socket, 1 + job % 50 * 500);
                continue;
            }
            let mut command = weftlink(&format!("bench overlap --server {socket} --min-bytes 64k"));
            let victims = Launcher::start(
                command.env("WEFTLINK_SECRET", SECRET).env("WEFTLINK_FLIGHT_DIR", "off"),
            );
            victims.lines(1);
            std::thread::sleep(Duration::from_millis(job as u64 / 50 % 20));
        }
        footprints.push(footprint(&server));
    }
    println!("descriptors, mappings and KiB: {footprints:?}");
    let [before, after] = [footprints[0], footprints[1]];
    // The door keeps a descriptor for each of the threads that have slept on it at once.
    let is_flat = (0..3).all(|which| after[which] <= before[which] + [4, 0, 8192][which]);
    assert!(is_flat, "{footprints:?}");
    server.signal(Signal::SIGTERM);
    let outcome = server.finish();
    assert_eq!((outcome.code, &*outcome.stderr), (Some(0), ""));
}

#[test]
fn the_server_refuses_options_that_it_cannot_use() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let listen = format!("--listen {}", taken.local_addr().unwrap());
    for (options, code, words) in [
        ("--max-queue 0", 2, "from 1 to 4096"),
        ("--lazy-unpinning maybe", 2, "on or off"),
        ("--max-pinned lots", 2, "such as 512M"),
        ("--listen 127.0.0.1:70000", 1, "give HOST or HOST:PORT"),
        (&listen, 1, "in use"),
    ] {
        fails(
            weftlink(&format!("offload serve {options}")).env("WEFTLINK_SECRET", SECRET),
            code,
            words,
        );
    }
}

#[test]
fn the_benchmark_checks_both_methods_with_a_server_of_its_own() {
    let report =
        document(&mut weftlink("bench overlap -n 3 --min-bytes 100k --max-bytes 100k --json"));
    let rows = report["results"].as_array().unwrap();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["method"])), ["offloaded", "host"]);
    for row in rows {
        let [alone, compute, overall, overlap] =
            ["communication_us", "compute_us", "overall_us", "overlap_percent"]
                .map(|name| row[name].as_f64().unwrap());
        assert!(row["wrong"] == 0 && compute >= 0.99 * alone, "{row}");
        assert!(
            (overlap - (100.0 - 100.0 * (overall - compute) / alone).max(0.0)).abs() < 1e-6,
            "{row}"
        );
    }
    let table = succeeds(&mut weftlink("bench overlap -n 1 --backend tcp --heap --max-bytes 8"));
    assert!(table.contains("in heap memory") && table.contains("offloaded"), "{table}");
}
