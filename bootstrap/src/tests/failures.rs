use super::*;
use crate::handshake::CLAIM_BYTES;
use crate::{MAX_RANKS, MAX_SHARE_BYTES};

#[test]
fn missing_ranks_are_named_whoever_runs_out_of_time_first() {
    for timeouts in [[BRIEF, PATIENCE], [PATIENCE, BRIEF]] {
        let venue = Venue::new(4);
        let ranks = [start(venue.job(0), timeouts[0]), start(venue.job(2), timeouts[1])];
        for error in ranks.map(failure) {
            assert_says(&error, "timed out after 1s waiting for rank 1, rank 3; check");
        }
    }
}

#[test]
fn a_long_list_of_missing_ranks_is_cut_short() {
    let error = Rendezvous::join(&Venue::new(MAX_RANKS).job(0), Duration::ZERO).unwrap_err();
    assert_says(&error, "rank 31, rank 32 and 1048543 more");
}

#[test]
fn a_rank_that_never_calls_allgather_is_named() {
    for idle in [0, 2] {
        let venue = Venue::new(3);
        let mut ranks = [0, 1, 2].map(|rank| start(venue.job(rank), BRIEF)).map(joined);
        ranks.swap(idle, 2);
        for shares in on_each(&mut ranks[..2], |_, rank| rank.allgather(b"x")) {
            assert_says(&shares.unwrap_err(), &format!("waiting for rank {idle};"));
        }
    }
}

#[test]
fn a_duplicate_rank_fails_everyone_and_a_latecomer_is_told() {
    let venue = Venue::new(3);
    let root = venue.start(0);
    let twins = [venue.start(1), venue.start(1)].map(failure);
    for error in twins.into_iter().chain([venue.start(2), root].map(failure)) {
        assert_eq!(error, Error::DuplicateRank { rank: 1 });
    }
}

#[test]
fn sizes_that_disagree_fail_everyone() {
    let venue = Venue::new(3);
    let odd = start(Job { size: 5, ..venue.job(4) }, PATIENCE);
    for error in [venue.start(1), venue.start(0), odd].map(failure) {
        assert_eq!(error, Error::SizeMismatch { rank: 4, size: 5, root_size: 3 });
    }
}

#[test]
fn a_rank_of_another_version_fails_everyone() {
    let venue = Venue::new(3);
    let ranks = [venue.start(0), venue.start(1)];
    let _newer = venue.pose_as(2, 77);
    for error in ranks.map(failure) {
        assert_eq!(error, Error::VersionMismatch { rank: 2, version: 77, root_version: VERSION });
    }
}

#[test]
fn a_root_of_another_version_is_named() {
    let venue = Venue::new(2);
    let rank = venue.start(1);
    let mut stream = venue.pose_as_root();
    let root = handshake::greeting(77, NO_TAG).unwrap();
    let greetings = Greetings { rank: read(&mut stream, GREETING_BYTES), root };
    stream.write_all(&greetings.root).unwrap();
    let verdict = greetings.verdict(&venue.secret, &read(&mut stream, CLAIM_BYTES)).unwrap();
    stream.write_all(&verdict).unwrap();
    assert_eq!(
        failure(rank),
        Error::VersionMismatch { rank: 1, version: VERSION, root_version: 77 }
    );
}

#[test]
fn a_depth_that_no_tree_of_the_job_has_is_refused() {
    for depth in [0, 2, u32::MAX] {
        let venue = Venue::new(2);
        let rank = venue.start(1);
        let mut stream = venue.pose_as_root();
        let root = handshake::greeting(VERSION, NO_TAG).unwrap();
        let greetings = Greetings { rank: read(&mut stream, GREETING_BYTES), root };
        stream.write_all(&greetings.root).unwrap();
        let verdict = greetings.verdict(&venue.secret, &read(&mut stream, CLAIM_BYTES)).unwrap();
        let answers = [Frame::Adopted { depth }.encode(), Frame::Welcome(Vec::new()).encode()];
        stream.write_all(&[&verdict, &answers.concat()[..]].concat()).unwrap();
        assert_eq!(failure(rank), Error::Protocol { rank: 0 });
    }
}

#[test]
fn a_child_that_sends_more_shares_than_there_are_ranks_is_not_heard_out() {
    let venue = Venue::new(2);
    let root = venue.start(0);
    let (mut child, _) = venue.pose_as(1, VERSION);
    let mut root = joined(root);
    // If they were all read first, the repeat would be blamed on the rank that they name.
    child.write_all(&Frame::Share(0, Vec::new()).encode().repeat(3)).unwrap();
    assert_eq!(root.allgather(b"x"), Err(Error::Protocol { rank: 1 }));
}

#[test]
fn a_wrong_secret_fails_its_holder_and_is_mentioned_on_timeout() {
    let venue = Venue::new(3);
    let ranks = [start(venue.job(0), BRIEF), venue.start(1)];
    let odd = start(Job { secret: Secret::random().unwrap(), ..venue.job(2) }, PATIENCE);
    assert_eq!(failure(odd), Error::WrongSecret { root: venue.address.to_string() });
    for error in ranks.map(failure) {
        assert_says(&error, "waiting for rank 2; a process with the wrong secret");
    }
}

#[test]
fn a_root_that_is_absent_or_silent_is_unreachable() {
    let venue = Venue::new(2);
    let join = || Rendezvous::join(&venue.job(1), Duration::from_millis(200)).unwrap_err();
    assert_says(&join(), &format!("cannot reach rank 0 at {}: Connection refused", venue.address));
    venue.reservation.listen(1).unwrap();
    assert_says(&join(), "did not answer");
}

#[test]
fn a_port_in_use_is_named() {
    let venue = Venue::new(2);
    venue.reservation.listen(1).unwrap();
    assert_eq!(failure(venue.start(0)), Error::PortInUse { root: venue.address.to_string() });
}

#[test]
fn a_rank_that_exits_while_others_join_is_named() {
    let venue = Venue::new(4);
    let ranks = [venue.start(0), venue.start(1)];
    drop(venue.pose_as(2, VERSION));
    assert_eq!(ranks.map(failure), [2, 2].map(|rank| Error::RankLeft { rank }));
}

#[test]
fn a_rank_that_exits_before_an_allgather_is_named_every_time() {
    for rank in [0, 1] {
        let mut ranks = Venue::new(4).join_all();
        ranks.remove(rank);
        on_each(&mut ranks, |_, survivor| {
            for _ in 0..2 {
                assert_eq!(
                    survivor.allgather(&[0; MAX_SHARE_BYTES]),
                    Err(Error::RankLeft { rank })
                );
            }
        });
    }
}

#[test]
fn a_share_above_the_limit_is_refused() {
    let bytes = MAX_SHARE_BYTES + 1;
    let mut ranks = Venue::new(2).join_all();
    let results = on_each(&mut ranks, |at, rank| rank.allgather(&vec![0; at * bytes]));
    assert_eq!(results, [Err(Error::RankLeft { rank: 1 }), Err(Error::TooLarge { bytes })]);
}

#[test]
fn a_frame_that_claims_gigabytes_is_refused() {
    let venue = Venue::new(2);
    let root = venue.start(0);
    let (mut stream, _) = venue.pose_as(1, VERSION);
    let mut root = joined(root);
    stream.write_all(&[2, 0xff, 0xff, 0xff, 0xff]).unwrap();
    assert_eq!(root.allgather(b""), Err(Error::Protocol { rank: 1 }));
}

#[test]
fn a_job_made_by_hand_is_checked() {
    let venue = Venue::new(2);
    assert_says(&failure(venue.start(2)), "WEFTLINK_RANK is \"2\"");
    let rootless = start(Job { root: None, ..venue.job(1) }, PATIENCE);
    assert_says(&failure(rootless), "WEFTLINK_ROOT must be set");
}
