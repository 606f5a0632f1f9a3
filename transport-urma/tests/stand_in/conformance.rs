//! The conformance suite, within one process.

use weftlink_transport::conformance::{self, Alone, Outcome};
use weftlink_transport_urma::Urma;

use crate::build::RELEASES;
use crate::host::{self, BONDING, NEWEST, RC, RM};

fn conforms() {
    let report = conformance::run(&Urma, &host::options(), &mut Alone, &mut |_| {}).unwrap();
    for case in report.cases {
        let is_excused =
            case.name.ends_with("mapping") && matches!(case.outcome, Outcome::NotOffered(_));
        assert!(case.outcome == Outcome::Passed || is_excused, "{case}");
    }
}

#[test]
fn in_rm() {
    RELEASES.into_iter().for_each(|release| host::run(release, &[RM], conforms));
}

#[test]
fn in_rc() {
    RELEASES.into_iter().for_each(|release| host::run(release, &[RC], conforms));
}

#[test]
fn on_the_other_types_of_path() {
    host::run(RELEASES[1], &[RM, ("WEFTLINK_URMA_TP", "rtp")], conforms);
    host::run(RELEASES[1], &[RC, ("WEFTLINK_URMA_TP", "ctp")], conforms);
}

#[test]
fn on_a_bonding_device() {
    host::run(NEWEST, &[BONDING, RC], conforms);
}

#[test]
fn with_short_queues() {
    host::run(RELEASES[0], &[RM, ("URMA_STAND_IN_DEPTH", "64")], conforms);
}
