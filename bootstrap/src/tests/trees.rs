//! Jobs that are too large for the root to talk to every rank.

use weftlink_transport::Ports;
use weftlink_transport::settings::Settings;

use super::*;
use crate::tree::FAN_OUT;

const SIZE: usize = 3 * FAN_OUT;

/// Starts ranks so that the first `FAN_OUT` are the root's children, and the rest are not.
fn start_in_two_levels(venue: &Venue, ranks: usize, timeout: Duration) -> Vec<Joining> {
    let start = |rank| {
        if rank == FAN_OUT + 1 {
            // Nothing tells when the others have come. Too short a pause only tests less.
            thread::sleep(BRIEF / 4);
        }
        start(venue.job(rank), timeout)
    };
    (0..ranks).map(start).collect()
}

#[test]
fn no_rank_has_more_than_its_share_of_children() {
    let mut ranks = Venue::new(100).join_all();
    let children = Vec::from_iter(ranks.iter().map(Rendezvous::children));
    assert_eq!(children.iter().sum::<usize>(), 99);
    // On a busy machine a parent may answer so late that its child stays with the root.
    assert!(children[0] < 50 && children[1..].iter().all(|&it| it <= FAN_OUT), "{children:?}");
    let all = Vec::from_iter((0..100).map(|rank| vec![rank]));
    on_each(&mut ranks, |at, rank| assert_eq!(rank.allgather(&[at as u8]).unwrap(), all));
}

#[test]
fn a_missing_rank_is_named_at_every_level_when_a_leaf_runs_out_of_time() {
    let venue = Venue::new(SIZE);
    let mut ranks = start_in_two_levels(&venue, SIZE - 2, PATIENCE);
    ranks.push(start(venue.job(SIZE - 1), 3 * BRIEF));
    for error in ranks.into_iter().map(failure) {
        assert_says(&error, &format!("after 3s waiting for rank {};", SIZE - 2));
    }
}

#[test]
fn a_duplicate_of_a_leaf_fails_everyone() {
    let venue = Venue::new(SIZE);
    let mut ranks = start_in_two_levels(&venue, SIZE - 1, PATIENCE);
    thread::sleep(BRIEF / 2);
    ranks.push(venue.start(SIZE - 2));
    for error in ranks.into_iter().map(failure) {
        assert_eq!(error, Error::DuplicateRank { rank: SIZE - 2 });
    }
}

#[test]
fn a_parent_or_a_leaf_that_leaves_or_idles_is_the_only_rank_named() {
    for (is_parent, leaves) in [(true, true), (false, true), (true, false), (false, false)] {
        let mut ranks = Venue::new(SIZE).join_all();
        let rank = (1..SIZE).rfind(|&at| (ranks[at].children() > 0) == is_parent).unwrap();
        let _idle = Some(ranks.remove(rank)).filter(|_| !leaves);
        ranks.iter_mut().for_each(|it| it.restart_timeout(if leaves { PATIENCE } else { BRIEF }));
        for error in on_each(&mut ranks, |_, it| it.allgather(b"x").unwrap_err()) {
            match error {
                Error::Timeout { missing, .. } if !leaves => assert_eq!(missing, [rank]),
                error => assert_eq!(error, Error::RankLeft { rank }),
            }
        }
    }
}

#[test]
fn a_rank_that_cannot_reach_its_parent_stays_with_the_root() {
    let venue = Venue::new(FAN_OUT + 2);
    let root = venue.start(0);
    let (_reservation, closed) = reserve("127.0.0.1:0");
    let _parents = Vec::from_iter((1..=FAN_OUT).map(|rank| {
        let (mut stream, _) = venue.pose_listening_at(closed.port(), rank, VERSION);
        read(&mut stream, Frame::Adopted { depth: 1 }.encode().len());
        stream
    }));
    joined(venue.start(FAN_OUT + 1));
    assert_eq!(joined(root).children(), FAN_OUT + 1);
}

#[test]
fn a_search_does_not_take_another_rank_for_the_root() {
    let venue = Venue::new(SIZE);
    let (_reservation, parent) = reserve("127.0.0.1:0");
    let mut settings = Settings::default();
    settings.set("WEFTLINK_PORTS", parent.port().to_string());
    let ranks = [
        venue.start(0),
        start(Job { ports: Ports::read(&settings).unwrap(), ..venue.job(1) }, PATIENCE),
    ];
    let deadline = Deadline::after(PATIENCE);
    while TcpStream::connect(parent).is_err() {
        assert!(!deadline.has_passed(), "rank 1 never listened");
        thread::sleep(Duration::from_millis(1));
    }
    let error =
        Rendezvous::search(&venue.job(2), "127.0.0.1", parent.port()..=parent.port(), BRIEF);
    assert_says(&error.unwrap_err(), "cannot reach rank 0");
    let rest = Vec::from_iter((2..SIZE).map(|rank| venue.start(rank)));
    ranks.into_iter().chain(rest).for_each(|rank| drop(joined(rank)));
}
