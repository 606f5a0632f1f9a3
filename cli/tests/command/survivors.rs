//! `weftlink run --keep-going`, and the example solver that loses ranks.

#[path = "../../../examples/survivors.rs"]
#[expect(dead_code, reason = "its `main` is not called")]
mod example;

use crate::launcher::run;
use crate::printed::{Printed, fails};

const DEATHS: &str = "TEST_DEATHS";

/// Starts copies of itself as the ranks.
#[test]
fn the_solver_finishes_with_the_ranks_that_are_left() {
    if let Ok(deaths) = std::env::var(DEATHS) {
        let deaths = Vec::from_iter(deaths.split_whitespace().map(str::to_owned));
        return print!("{}", example::run(&deaths).unwrap());
    }
    for (backend, deaths, left) in [("shm", "", 4), ("shm", "0@10", 3), ("tcp", "2@1 0@2 3@20", 1)]
    {
        let mut command = run(&["-n", "4", "--keep-going", "--backend", backend, "--"]);
        command.arg(std::env::current_exe().unwrap()).env(DEATHS, deaths);
        command.args(["--nocapture", "--exact", std::thread::current().name().unwrap()]);
        let printed = Printed::by(&mut command);
        assert_eq!(printed.code, Some(0), "{printed:#?}");
        assert_eq!(
            printed.stderr.matches("was killed by SIGKILL").count(),
            4 - left,
            "{printed:#?}"
        );
        let (_, report) = printed.stdout.split_once(&format!("{left} ranks finished")).unwrap();
        let error = report.lines().next().unwrap().rsplit(' ').next().unwrap();
        assert!(error.parse::<f64>().unwrap() < 1e-10, "{report}");
    }
}

#[test]
fn a_job_that_keeps_going_fails_if_its_last_rank_does() {
    let script = "[ $WEFTLINK_RANK = 0 ] && exit 3; sleep 1.2; echo outlived; exit $LAST";
    let job = |last| {
        let mut command = run(&["-n", "2", "--keep-going", "--", "sh", "-c", script]);
        command.env("LAST", last);
        command
    };
    for (last, code) in [("0", 0), ("4", 3)] {
        assert_eq!(fails(&mut job(last), code, "rank 0 exited with status 3").stdout, "outlived\n");
    }
}
