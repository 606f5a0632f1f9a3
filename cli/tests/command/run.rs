//! `weftlink run`, with real processes.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{kill, killpg};
use nix::unistd::Pid;
use socket2::{Domain, Socket, Type};
use weftlink_bootstrap::{Job, Rendezvous, under_launcher};
use weftlink_transport::settings::Settings;

use crate::launcher::{
    Launcher, PATIENCE, attach_terminal, await_state, finish, ignore, run, shell,
};

/// Waits in a way that lets a shell run its traps at once.
const IDLE: &str = "while :; do sleep 600 & wait; done";

/// Two ranks that print each of `names` that they get, and exit on SIGUSR2.
fn signal_printers(names: &str) -> std::process::Command {
    let traps = format!("for s in {names}; do trap \"echo $s\" $s; done; trap 'exit 0' USR2");
    shell(2, &format!("{traps}; echo ready; {IDLE}"))
}

fn start_ready(command: &mut std::process::Command) -> Launcher {
    let job = Launcher::start(command);
    assert_eq!(job.lines(2), ["ready"; 2]);
    job
}

#[track_caller]
fn assert_no_more_signals(job: Launcher) {
    job.signal(SIGUSR2);
    let outcome = job.finish();
    assert!(outcome.code == Some(0) && outcome.lines.is_empty(), "{outcome:?}");
}

#[test]
fn ranks_get_their_variables() {
    let script = "echo $WEFTLINK_RANK/$WEFTLINK_SIZE $WEFTLINK_BACKEND";
    let outcome = finish(&mut run(&["-n", "3", "--backend", "tcp", "--", "sh", "-c", script]));
    assert_eq!(outcome.lines, ["0/3 tcp", "1/3 tcp", "2/3 tcp"]);
    assert_eq!((outcome.code, &*outcome.stderr), (Some(0), ""));
    assert_eq!(finish(&mut shell(1, "echo ${WEFTLINK_BACKEND-unset}")).lines, ["unset"]);
}

#[test]
fn the_secret_is_the_users_or_new_for_each_job() {
    let job = || shell(2, "echo $WEFTLINK_SECRET");
    let [first, second] = [(); 2].map(|()| finish(&mut job()).lines);
    assert!(first[0].len() == 64 && first[0] == first[1] && first != second);
    let mine = "my-own-long-secret";
    assert_eq!(finish(job().env("WEFTLINK_SECRET", mine)).lines, [mine; 2]);
    let short = finish(job().env("WEFTLINK_SECRET", "hunter2"));
    assert!(short.code == Some(1) && short.lines.is_empty(), "{short:?}");
    assert!(short.stderr.contains("16 characters") && !short.stderr.contains("hunter2"));
}

#[test]
fn the_root_port_is_reserved() {
    let job = Launcher::start(&mut shell(1, "echo $WEFTLINK_ROOT; exec sleep 600"));
    let root: SocketAddr = job.lines(1)[0].parse().unwrap();
    assert!(root.ip().is_loopback());
    let rival = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    assert_eq!(rival.bind(&root.into()).unwrap_err().kind(), ErrorKind::AddrInUse);
}

/// Starts copies of itself as the ranks.
#[test]
fn ranks_find_each_other() {
    let settings = Settings::from_env();
    if under_launcher(&settings) {
        let job = Job::from_settings(&settings).unwrap();
        let shares = Rendezvous::join(&job, PATIENCE).unwrap().allgather(&[job.rank as u8]);
        println!("gathered {:?}", shares.unwrap().concat());
        return;
    }
    let mut command = run(&["-n", "5", "--"]);
    command.arg(std::env::current_exe().unwrap());
    let outcome = finish(command.args(["--exact", "run::ranks_find_each_other", "--nocapture"]));
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    assert_eq!(outcome.lines.concat().matches("gathered [0, 1, 2, 3, 4]").count(), 5);
}

#[test]
fn arguments_and_output_pass_unchanged() {
    let script = r#"printf '%s|\377\0' "$@"; printf 'no newline' >&2"#;
    let output = run(&["-n", "1", "sh", "-c", script, "sh", "-n", "", "a b"]).output().unwrap();
    assert_eq!(output.stdout, b"-n|\xff\0|\xff\0a b|\xff\0");
    assert_eq!(output.stderr, b"no newline");
}

#[test]
fn only_rank_zero_reads_stdin() {
    let mut job = Launcher::start(shell(3, "read line; echo $R:$line").stdin(Stdio::piped()));
    assert_eq!(job.lines(2), ["1:", "2:"]);
    job.child.stdin.take().unwrap().write_all(b"hello\n").unwrap();
    assert_eq!(job.finish().lines, ["0:hello"]);
}

#[test]
fn rank_zero_reads_a_terminal() {
    let mut command = shell(2, "read line; echo $R:$line");
    let mut keyboard = attach_terminal(&mut command);
    let job = Launcher::start(&mut command);
    keyboard.write_all(b"typed\n").unwrap();
    assert_eq!(job.finish().lines, ["0:typed", "1:"]);
}

fn cpus_of(process: Pid) -> BTreeSet<usize> {
    let set = sched_getaffinity(process).unwrap();
    (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu).unwrap()).collect()
}

/// Each rank's CPUs, when the launcher may use `allowed`.
fn placement(allowed: &BTreeSet<usize>, ranks: usize, flags: &[&str]) -> Vec<BTreeSet<usize>> {
    let mut mask = CpuSet::new();
    allowed.iter().for_each(|&cpu| mask.set(cpu).unwrap());
    let mut command = run(flags);
    command.args(["-n", &ranks.to_string(), "sh", "-c", "echo $$; exec sleep 600"]);
    // SAFETY: only a system call runs between fork and exec.
    unsafe { command.pre_exec(move || Ok(sched_setaffinity(Pid::from_raw(0), &mask)?)) };
    let job = Launcher::start(&mut command);
    job.ids(ranks).into_iter().map(cpus_of).collect()
}

#[test]
fn ranks_are_bound_within_the_launchers_cpus_when_there_are_enough() {
    let allowed: BTreeSet<_> = cpus_of(Pid::from_raw(0)).into_iter().take(4).collect();
    let count = allowed.len();
    let mut bound = placement(&allowed, count, &[]);
    bound.sort();
    assert_eq!(bound, allowed.iter().map(|&cpu| BTreeSet::from([cpu])).collect::<Vec<_>>());
    assert_eq!(placement(&allowed, count + 1, &[]), vec![allowed.clone(); count + 1]);
    assert_eq!(placement(&allowed, count, &["--no-bind"]), vec![allowed.clone(); count]);
    let last = BTreeSet::from([*allowed.last().unwrap()]);
    assert_eq!(placement(&last, 1, &[]), [last]);
}

#[test]
fn a_failed_rank_is_named_and_the_others_are_ended() {
    for (failure, code, message) in [
        ("exit 3", 3, "exited with status 3"),
        ("exit 1", 1, "exited with status 1"),
        ("kill -SEGV $$", 139, "was killed by SIGSEGV"),
        ("kill -40 $$", 168, "was killed by signal 40"),
    ] {
        let mut command = shell(3, &format!("[ $R = 1 ] && {failure}; exec sleep 600"));
        ignore(&mut command, SIGCHLD);
        let outcome = finish(&mut command);
        assert_eq!(outcome.stderr, format!("weftlink: rank 1 {message}\n"));
        assert_eq!(outcome.code, Some(code));
    }
}

#[test]
fn survivors_may_report_and_are_then_terminated_and_killed() {
    let script =
        format!("trap 'echo TERM' TERM; trap 'echo my error; exit 9' USR1; echo $R $$; {IDLE}");
    let job = Launcher::start(&mut shell(3, &script));
    let ranks = job.ids(3);
    kill(ranks[2], SIGKILL).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(100));
    kill(ranks[0], SIGUSR1).unwrap();
    let outcome = job.finish();
    assert_eq!(outcome.lines, ["TERM", "my error"]);
    assert!(outcome.stderr.starts_with("weftlink: rank 2 was killed by SIGKILL\n"), "{outcome:?}");
    assert!(!outcome.stderr.contains("rank 0") && outcome.code == Some(137), "{outcome:?}");
}

/// The report when ranks end in this order while their parent is stopped. SIGUSR1 makes a rank
/// exit with status 1.
fn report_for(endings: [(usize, Signal); 2]) -> String {
    let script = format!("trap 'exit 1' USR1; echo $R $$; [ $R = 0 ] && echo parent $PPID; {IDLE}");
    let job = Launcher::start(&mut shell(2, &script));
    let processes = job.ids(3);
    kill(processes[2], SIGSTOP).unwrap();
    await_state(processes[2], 'T');
    for (rank, signal) in endings {
        kill(processes[rank], signal).unwrap();
        await_state(processes[rank], 'Z');
    }
    kill(processes[2], SIGCONT).unwrap();
    job.finish().stderr
}

#[test]
fn of_ranks_that_end_together_the_cause_is_named() {
    let killed = "weftlink: rank 1 was killed by SIGKILL\n";
    assert_eq!(report_for([(1, SIGKILL), (0, SIGTERM)]), killed);
    assert_eq!(report_for([(0, SIGUSR1), (1, SIGKILL)]), killed);
    assert_eq!(report_for([(1, SIGUSR1), (0, SIGUSR1)]), "weftlink: rank 1 exited with status 1\n");
}

#[test]
fn each_signal_is_forwarded_once() {
    let job = start_ready(&mut signal_printers("INT TERM HUP QUIT USR1"));
    for signal in [SIGUSR1, SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
        job.signal(signal);
        assert_eq!(job.lines(2), [&signal.as_str()[3..]; 2]);
    }
    assert_no_more_signals(job);
}

#[test]
fn ctrl_c_arrives_once() {
    let mut command = signal_printers("INT");
    let mut keyboard = attach_terminal(&mut command);
    let job = start_ready(&mut command);
    // Holding the launcher back keeps a second signal from merging with the first.
    job.signal(SIGSTOP);
    await_state(job.id(), 'T');
    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(job.lines(2), ["INT"; 2]);
    job.signal(SIGCONT);
    assert_no_more_signals(job);
}

#[test]
fn a_signal_to_the_launchers_group_arrives_once() {
    let job = start_ready(&mut signal_printers("INT"));
    job.signal(SIGSTOP);
    await_state(job.id(), 'T');
    killpg(job.id(), SIGINT).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(100));
    job.signal(SIGCONT);
    assert_eq!(job.lines(2), ["INT"; 2]);
    assert_no_more_signals(job);
}

#[test]
fn a_terminal_that_hangs_up_ends_the_job() {
    let mut command = shell(2, "echo ready; exec sleep 600");
    let keyboard = attach_terminal(&mut command);
    let job = start_ready(&mut command);
    drop(keyboard);
    assert_eq!(job.finish().code, Some(129));
}

#[test]
fn only_a_terminating_signal_is_followed_by_sigkill() {
    let mut nohup = signal_printers("USR1");
    ignore(&mut nohup, SIGHUP);
    let spared = start_ready(&mut nohup);
    spared.signal(SIGHUP);
    spared.signal(SIGUSR1);
    assert_eq!(spared.lines(2), ["USR1"; 2]);

    let stubborn = start_ready(&mut signal_printers("TERM"));
    stubborn.signal(SIGTERM);
    let outcome = stubborn.finish();
    assert!(outcome.code == Some(137) && outcome.stderr.contains("killing"), "{outcome:?}");
    assert_no_more_signals(spared);
}

/// Starts a grandchild and a great-grandchild in another session, and prints their ids.
const DAEMONS: &str = "setsid sh -c 'sleep 600 & echo $!; echo $$; wait' &";

#[test]
fn descendants_end_with_the_job() {
    let mut job = Launcher::start(shell(1, &format!("{DAEMONS} cat")).stdin(Stdio::piped()));
    let daemons = job.ids(2);
    drop(job.child.stdin.take());
    assert!(job.child.wait().unwrap().success());
    assert!(daemons.into_iter().all(|daemon| kill(daemon, None).is_err()));
}

#[test]
fn descendants_end_when_the_launcher_or_the_supervisor_is_killed() {
    for kills_launcher in [true, false] {
        let job = Launcher::start(&mut shell(2, &format!("{DAEMONS} echo parent $PPID; wait")));
        let supervisor = job.ids(6)[5];
        kill(if kills_launcher { job.id() } else { supervisor }, SIGKILL).unwrap();
        assert_eq!(job.finish().code, (!kills_launcher).then_some(137));
    }
}

#[test]
fn ranks_end_when_both_are_killed() {
    let job = Launcher::start(&mut shell(2, "echo $PPID; exec sleep 600"));
    let supervisor = job.ids(2)[0];
    job.signal(SIGSTOP);
    await_state(job.id(), 'T');
    kill(supervisor, SIGKILL).unwrap();
    job.signal(SIGKILL);
    assert_eq!(job.finish().code, None);
}

#[test]
fn bad_arguments_are_explained() {
    for (arguments, code, words) in [
        (&["-n", "0", "true"][..], 2, "must be from 1 to"),
        (&["-n", "-2", "true"], 2, "must be from 1 to"),
        (&["-n", "2"], 2, "<PROGRAM>"),
        (&["-n", "2", "--backend", "", "true"], 2, "--backend"),
        (&["-n", "2", "--backend", "udp", "true"], 2, "\"udp\"; this build has: shm, tcp"),
        (&["-n", "2", "/no/such/program"], 127, "\"/no/such/program\" as rank 0: No such file"),
        (&["-n", "2", "/dev/null"], 126, "Permission denied"),
    ] {
        let outcome = finish(&mut run(arguments));
        assert!(outcome.code == Some(code) && outcome.stderr.contains(words), "{outcome:?}");
    }
}
