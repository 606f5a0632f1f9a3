use std::net::IpAddr;
use std::os::unix::thread::JoinHandleExt;

use super::*;
use crate::MAX_SHARE_BYTES;

#[test]
fn every_rank_gets_every_share_in_each_round() {
    let mut random = fastrand::Rng::with_seed(7);
    for size in [1, 2, 3, 8, 70] {
        let mut ranks = Venue::new(size).join_all();
        for lengths in [0..1, 0..300, MAX_SHARE_BYTES..MAX_SHARE_BYTES + 1] {
            let mut shares: Vec<_> =
                (0..size).map(|_| vec![0; random.usize(lengths.clone())]).collect();
            shares.iter_mut().for_each(|share| random.fill(share));
            on_each(&mut ranks, |at, rank| assert!(rank.allgather(&shares[at]).unwrap() == shares));
        }
    }
}

#[test]
fn ranks_start_in_any_order_with_any_timeout_and_reuse_the_port() {
    let venue = Venue::new(3);
    for order in [[0, 1, 2], [2, 0, 1], [2, 1, 0]] {
        let ranks = order.map(|rank| {
            thread::sleep(Duration::from_millis(20));
            start(venue.job(rank), Duration::MAX)
        });
        let shares = on_each(&mut ranks.map(joined), |at, rank| rank.allgather(&[order[at] as u8]));
        assert_eq!(shares, vec![Ok(vec![vec![0], vec![1], vec![2]]); 3]);
    }
}

#[test]
fn a_job_of_one_leaves_its_root_address_alone() {
    let venue = Venue::new(1);
    venue.reservation.listen(1).unwrap();
    assert!(Rendezvous::join(&venue.job(0), Duration::ZERO).unwrap().local_ip().is_loopback());
}

#[test]
fn the_local_address_is_that_of_the_connection() {
    for (root, expected) in [("127.0.0.2:0", ["127.0.0.2", "127.0.0.1"]), ("[::1]:0", ["::1"; 2])] {
        let found: Vec<_> =
            Venue::at(root, 2).join_all().iter().map(Rendezvous::local_ip).collect();
        assert_eq!(found, expected.map(|ip| ip.parse::<IpAddr>().unwrap()));
    }
}

#[test]
fn the_root_may_be_a_host_name() {
    let venue = Venue::new(2);
    let root = Some(format!("localhost:{}", venue.address.port()));
    let ranks = [0, 1].map(|rank| start(Job { root: root.clone(), ..venue.job(rank) }, PATIENCE));
    assert!(ranks.map(joined).iter().all(|rank| rank.local_ip().is_loopback()));
}

#[test]
fn signals_interrupt_nothing() {
    extern "C" fn do_nothing(_: libc::c_int) {}
    // SAFETY: the handler does nothing, and no other test uses this signal.
    unsafe { libc::signal(libc::SIGUSR1, do_nothing as *const () as libc::sighandler_t) };
    let venue = Venue::new(3);
    let mut ranks = Vec::new();
    for rank in [1, 0, 2] {
        ranks.push(venue.start(rank));
        for thread in ranks.iter().cycle().take(100) {
            // SAFETY: the thread has not been joined, so its id is still its own.
            unsafe { libc::pthread_kill(thread.as_pthread_t(), libc::SIGUSR1) };
            thread::sleep(Duration::from_micros(200));
        }
    }
    ranks.into_iter().for_each(|rank| drop(joined(rank)));
}
