//! `weftlink check`.

use crate::job::unreadable_host_id;
use crate::launcher::{shell, weftlink};
use crate::printed::{fails, succeeds};

/// The summary's line for each backend.
fn summary(stdout: &str) -> Vec<&str> {
    stdout.split_once("Summary\n").unwrap().1.lines().map(str::trim).collect()
}

#[test]
fn every_backend_is_checked_and_each_case_is_shown_once() {
    let stdout = succeeds(&mut weftlink("check"));
    let sections: Vec<_> = stdout.split("Checking ").skip(1).collect();
    // Which others there are depends on the build and on the host.
    let checked = summary(&stdout).iter().filter(|line| !line.contains(": unavailable: ")).count();
    assert!(checked >= 2 && sections.len() == checked, "{stdout}");
    for ((name, cases), line) in ["shm", "tcp"].into_iter().zip(sections).zip(summary(&stdout)) {
        assert!(cases.starts_with(&format!("{name} on 2 ranks\n")), "{stdout}");
        assert_eq!(cases.matches("messages: every size: passed").count(), 1);
        let [passed, not_offered] =
            [": passed\n", ": not offered: "].map(|end| cases.matches(end).count());
        let tally = format!("{name}: {passed} passed, 0 failed, {not_offered} not offered");
        assert_eq!(line, format!("{tally}, on 2 ranks"));
    }
}

#[test]
fn a_named_backend_is_checked_alone() {
    for (mut command, start, end) in [
        (weftlink("check -n 1"), "shm: ", "on 1 rank"),
        (shell(3, "$W check --backend tcp"), "tcp: ", "on 3 ranks"),
    ] {
        let stdout = succeeds(command.env("WEFTLINK_BACKEND", "shm"));
        let [line] = summary(&stdout)[..] else { panic!("{stdout}") };
        assert!(line.starts_with(start) && line.ends_with(end), "{stdout}");
    }
}

#[test]
fn across_hosts_shm_is_checked_within_each_and_says_so() {
    let stdout = succeeds(&mut shell(3, "WEFTLINK_HOST_ID=host$((R % 2)) $W check"));
    let [shm, tcp, ..] = summary(&stdout)[..] else { panic!("{stdout}") };
    assert!(shm.ends_with("on 3 ranks, only within 2 groups that it cannot join"), "{stdout}");
    assert!(tcp.ends_with("on 3 ranks"), "{stdout}");
}

#[test]
fn a_case_that_fails_fails_the_command() {
    // Enough descriptors to open a transport, but not for the case with many links.
    let mut command = shell(1, "ulimit -n 16; exec $W check --backend tcp");
    let printed = fails(command.env("WEFTLINK_TIMEOUT", "1s"), 1, "backend tcp failed the check");
    let failed = printed.stdout.matches(": FAILED: rank 0: ").count();
    assert!(failed > 0 && printed.stdout.contains(&format!(" {failed} failed")), "{printed:?}");
}

#[test]
fn a_backend_that_one_rank_lacks_is_listed_and_fails_only_if_named() {
    let check = |arguments| {
        let script = format!("[ $R = 1 ] || unset WEFTLINK_HOST_ID; $W check {arguments}");
        let mut command = shell(2, &script);
        command.env("WEFTLINK_HOST_ID", unreadable_host_id());
        command
    };
    let stdout = succeeds(&mut check(""));
    let [shm, tcp, ..] = summary(&stdout)[..] else { panic!("{stdout}") };
    assert!(shm.starts_with("shm: unavailable: rank 1: WEFTLINK_HOST_ID"), "{stdout}");
    assert!(tcp.contains(" 0 failed"), "{stdout}");
    fails(&mut check("--backend shm"), 1, "backend shm is unavailable: rank 1: WEFTLINK_HOST_ID");
}

#[test]
fn having_no_backend_fails() {
    let mut command = shell(1, "exec 3>&-; ulimit -n 4; exec $W check");
    let printed = fails(&mut command, 1, "no backend is available");
    for line in &summary(&printed.stdout)[..2] {
        assert!(line.ends_with("raise `ulimit -n`"), "{printed:?}");
    }
}

#[test]
fn ranks_with_other_backends_are_refused() {
    let script = "$W check --backend $([ $R = 1 ] && echo shm || echo tcp)";
    fails(&mut shell(2, script), 1, "rank 1 was asked");
}
