//! `scripts/test-launchers` has the real launchers. These are their corners, and their faults.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::thread;

use super::*;

const PATIENCE: Duration = Duration::from_secs(60);

const BATCH: &str = "SLURM_JOB_ID=12 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_NODEID=0";
const STEP: &str = "SLURM_JOB_ID=12 SLURM_STEP_ID=3 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=8 \
                    SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[08-09] SLURM_NODEID=0";
const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none RANK=2 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 \
                        MASTER_ADDR=first MASTER_PORT=29500";
const HYDRA: &str = "PMI_FD=9 PMI_RANK=3 PMI_SIZE=5 MPI_LOCALNRANKS=5";

/// Later words replace earlier ones.
fn settings(words: &[&str]) -> Settings {
    let mut settings = Settings::default();
    for (name, value) in
        words.iter().flat_map(|it| it.split(' ')).filter_map(|it| it.split_once('='))
    {
        settings.set(name, value);
    }
    settings
}

fn find(words: &[&str]) -> Result<Option<Place>, Error> {
    Place::find_in(&settings(words), &Variables(settings(words)), PATIENCE)
}

fn found(words: &[&str]) -> (usize, usize, Way) {
    let place = find(words).unwrap().unwrap();
    (place.rank, place.size, place.way)
}

fn at(host: &str) -> Way {
    Way::ByName(RootHost::Named(host.to_owned()))
}

#[test]
fn a_script_or_a_shell_is_no_job() {
    for words in [
        &[BATCH][..],
        &[STEP, "SLURM_STEP_ID=4294967290"],
        &[STEP, "SLURM_STEP_ID=-6"],
        &[STEP, "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"],
        &[BATCH, "WORLD_SIZE=8 MASTER_ADDR=first MASTER_PORT=29500"],
        &[STEP, TORCHRUN, HYDRA, "WEFTLINK_LAUNCHER=None"],
    ] {
        assert_eq!(find(words), Ok(None), "{words:?}");
    }
}

#[test]
fn the_innermost_launcher_wins_unless_another_is_named() {
    let hydra = (3, 5, Way::Pmi { socket: 9, reach: Reach::ThisHost });
    let slurms_pmix = "PMIX_RANK=1 PMIX_NAMESPACE=slurm.pmix.12.3";
    assert_eq!(found(&[STEP]), (1, 8, at("n08")));
    assert_eq!(found(&[STEP, slurms_pmix, HYDRA, "PMI_JOBID=12.3"]), hydra);
    assert_eq!(found(&[STEP, slurms_pmix, HYDRA, TORCHRUN]), (2, 4, at("first")));
    assert_eq!(found(&[STEP, TORCHRUN, "WEFTLINK_LAUNCHER=Slurm\r"]), (1, 8, at("n08")));
    assert_eq!(found(&[TORCHRUN, "WEFTLINK_RANK=0 WEFTLINK_SIZE=1"]), (0, 1, Way::Settings));
    assert_eq!(found(&[TORCHRUN, "TORCHELASTIC_RUN_ID= MASTER_ADDR=[::1]"]), (2, 4, at("::1")));
}

#[test]
fn only_a_job_that_is_all_here_stays_on_loopback() {
    assert_eq!(found(&[STEP, "SLURM_STEP_NUM_NODES=1"]).2, Way::ByName(RootHost::This));
    assert_eq!(found(&[TORCHRUN, "LOCAL_WORLD_SIZE=4"]).2, Way::ByName(RootHost::This));
    for count in ["MPI_LOCALNRANKS=4", "MPI_LOCALNRANKS="] {
        assert_eq!(found(&[HYDRA, count]).2, Way::Pmi { socket: 9, reach: Reach::AnyHost });
    }
}

#[test]
fn malformed_variables_are_named() {
    let long = format!("TORCHELASTIC_RUN_ID={}", "é".repeat(100_000));
    for (launcher, word) in [
        (STEP, "SLURM_PROCID=8"),
        (STEP, "SLURM_PROCID="),
        (STEP, "SLURM_STEP_ID=batch"),
        (STEP, "SLURM_JOB_ID=x"),
        (STEP, "SLURM_STEP_NUM_TASKS=0"),
        (STEP, "SLURM_STEP_NUM_NODES=-1"),
        (STEP, "SLURM_STEP_NODELIST=n[1-"),
        (STEP, "WEFTLINK_LAUNCHER=pbs"),
        (STEP, "WEFTLINK_LAUNCHER=torchrun"),
        (TORCHRUN, "RANK=-1"),
        (TORCHRUN, "WORLD_SIZE=1048577"),
        (TORCHRUN, "MASTER_PORT=65536"),
        (TORCHRUN, "MASTER_ADDR=tcp://first"),
        (TORCHRUN, &long),
        (HYDRA, "PMI_FD=-1"),
        (HYDRA, "PMI_RANK=5"),
        (HYDRA, "PMI_SIZE=many"),
        ("OMPI_COMM_WORLD_SIZE=2", "PMIX_RANK=2"),
    ] {
        let message = find(&[launcher, word]).unwrap_err().to_string();
        let name = word.split('=').next().unwrap();
        assert!(message.starts_with(&format!("{name} is ")) && message.len() < 2000, "{message}");
    }
    let message = find(&["MPI_LOCALNRANKS=2 PMI_PORT=first:1"]).unwrap_err().to_string();
    assert!(message.contains("-pmi-port"), "{message}");
}

fn start_by_name(words: &[&str], rank: usize, more: &str) -> Result<Start, Error> {
    let Place { name, way: Way::ByName(root), .. } = find(words)?.unwrap() else { panic!() };
    let round =
        Round { rank, size: 2, key: format!("test-{}", std::process::id()), timeout: PATIENCE };
    by_name::start(&name, &root, &round, &settings(&["WEFTLINK_SECRET=0123456789abcdef", more]))
}

#[test]
fn a_task_0_that_the_others_would_not_find_says_so() {
    let error = start_by_name(&[STEP, "SLURM_PROCID=0 SLURM_NODEID=1"], 0, "").unwrap_err();
    assert!(error.to_string().contains("first node"), "{error}");
}

#[test]
fn two_jobs_with_the_same_user_host_and_ports_never_meet() {
    let start = |step: &str, rank| {
        let words = [STEP, "SLURM_STEP_NUM_NODES=1", step];
        (step.to_owned(), start_by_name(&words, rank, "WEFTLINK_PORTS=29100-29115").unwrap())
    };
    let [first, second] = ["SLURM_STEP_ID=1", "SLURM_STEP_ID=2"];
    let starts = [start(first, 0), start(second, 0), start(second, 1), start(first, 1)];
    let ranks = starts.map(|(step, start)| {
        thread::spawn(move || {
            let steps = start.join(PATIENCE).unwrap().allgather(step.as_bytes()).unwrap();
            assert_eq!(steps, [step.as_bytes(); 2]);
        })
    });
    ranks.into_iter().for_each(|rank| rank.join().unwrap());
}

/// The error of rank 1 of 3, from a launcher that gives these answers and then none.
fn against(answers: &[&str], timeout: Duration) -> String {
    let (ours, theirs) = UnixStream::pair().unwrap();
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut answers = answers.iter();
            for _ in BufReader::new(&theirs).lines().map_while(Result::ok) {
                match answers.next() {
                    Some(&"hang up") => break,
                    Some(&"") | None => {}
                    Some(answer) => drop((&theirs).write_all(format!("{answer}\n").as_bytes())),
                }
            }
        });
        let round = Round { rank: 1, size: 3, key: "key".to_owned(), timeout };
        let broadcast = |id| pmi::broadcast(ours.as_raw_fd(), &round, id);
        let error = share_id(1, Reach::ThisHost, &Settings::default(), broadcast).unwrap_err();
        ours.shutdown(std::net::Shutdown::Both).unwrap();
        error.to_string()
    })
}

const HELLO: &str = "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0";
const STORE: &str = "cmd=my_kvsname kvsname=store";
const BARRIER: &str = "cmd=barrier_out";

#[test]
fn a_broken_launcher_is_an_error_that_says_how() {
    let (flood, long_name) = ("x".repeat(100_000), format!("{STORE}{}", "e".repeat(300)));
    for (answers, cause) in [
        (&["hang up"][..], "not an open socket"),
        (&["HTTP/1.1 400"], "answered `init` wrongly"),
        (&["cmd=response_to_init rc=-1"], "refused `init` with code -1"),
        (&[&flood], "more than 1024 bytes"),
        (&[HELLO, &long_name], "no name for its store"),
        (&[HELLO, STORE, "hang up"], "closed its socket"),
        (&[HELLO, STORE, BARRIER, "cmd=get_result rc=1"], "refused `get`"),
        (&[HELLO, STORE, BARRIER, "cmd=get_result rc=0 value=xyz"], "something else"),
    ] {
        let message = against(answers, PATIENCE);
        assert!(message.contains("PMI") && message.contains(cause), "{message}");
    }
}

#[test]
fn a_silent_launcher_is_a_timeout() {
    let message = against(&[], Duration::from_millis(50));
    assert!(message.contains("timed out after 50ms waiting for the launcher's PMI"), "{message}");
}

#[test]
fn the_roll_names_who_is_missing_from_the_barrier() {
    let (here, absent) = ("cmd=lookup_result info=ok port=here", "cmd=lookup_result info=fail");
    let answers = [HELLO, STORE, "", "cmd=publish_result info=ok", here, here, here, absent];
    let message = against(&answers, Duration::from_secs(2));
    assert!(message.contains("waiting for rank 2;"), "{message}");
}

#[test]
fn a_descriptor_that_is_no_socket_is_not_written_to() {
    let file = tempfile::tempfile().unwrap();
    for socket in [file.as_raw_fd(), RawFd::MAX] {
        assert!(pmi::Client::greet(socket, PATIENCE).unwrap().is_none());
    }
    assert_eq!(file.metadata().unwrap().len(), 0);
}
