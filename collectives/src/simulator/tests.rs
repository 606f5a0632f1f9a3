use super::*;
use crate::{Chooser, Kind, Question, Tuning, algorithms};

const ALPHA: f64 = 2000.0;
const BETA: f64 = 0.1;
const GAMMA: f64 = 0.03;

/// The model of Thakur, Rabenseifner and Gropp: a message takes α + mβ in both directions at once,
/// reducing takes mγ, and copying is free.
fn textbook() -> Cluster {
    let link =
        Link { latency: ALPHA, gap: 0.0, bandwidth: 1.0 / BETA, core_bandwidth: f64::INFINITY };
    let (copy_bandwidth, reduce_bandwidth) = (f64::INFINITY, 1.0 / GAMMA);
    Cluster {
        network: link,
        ranks_per_host: 1,
        copy_bandwidth,
        reduce_bandwidth,
        ..Cluster::default()
    }
}

fn question(kind: Kind, len: usize) -> Question {
    Question { kind, len, is_ordered: false, is_mapped: false }
}

fn chooser(cluster: Cluster, ranks: usize) -> Chooser {
    Chooser::new(cluster, cluster.hosts(ranks), Tuning::default())
}

fn price(cluster: Cluster, ranks: usize, kind: Kind, name: &str, len: usize) -> f64 {
    let (chooser, mut all) = (chooser(cluster, ranks), algorithms::of(kind).iter());
    let named = all.find(|named| named.name == name).unwrap();
    let simulator =
        Simulator { cluster: &cluster, hosts: &chooser.hosts, mapped: false, is_one_way: false };
    simulator.price(named.algorithm, len, chooser.cut(named, 1))
}

#[track_caller]
fn assert_near(got: f64, expected: f64, tolerance: f64, what: impl std::fmt::Debug) {
    assert!((got / expected - 1.0).abs() <= tolerance, "{what:?}: {got} is not {expected}");
}

#[test]
fn it_agrees_with_the_textbook_formulas() {
    use Kind::*;
    for ranks in [2usize, 8, 64, 1024, 65536] {
        let (p, lg) = (ranks as f64, f64::from(ranks.ilog2()));
        let (vector, block) = (1 << 17, 16);
        let (n, share, all) = (vector as f64, (p - 1.0) / p, block as f64 * p);
        for (kind, name, len, latencies, bytes, reduced) in [
            (Barrier, "dissemination", 0, lg, 0.0, 0.0),
            (Broadcast, "binomial", vector, lg, lg * n, 0.0),
            (Broadcast, "scatter-ring", vector, lg + p - 1.0, 2.0 * share * n, 0.0),
            (Reduce, "binomial", vector, lg, lg * n, lg * n),
            (Allreduce, "doubling", vector, lg, lg * n, lg * n),
            (Allreduce, "binomial", vector, 2.0 * lg, 2.0 * lg * n, lg * n),
            (Allreduce, "ring", vector, 2.0 * (p - 1.0), 2.0 * share * n, share * n),
            (Allreduce, "halving-doubling", vector, 2.0 * lg, 2.0 * share * n, share * n),
            (Scan, "doubling", vector, lg, lg * n, lg * n),
            (Allgather, "dissemination", block, lg, share * all, 0.0),
            (Allgather, "ring", block, p - 1.0, share * all, 0.0),
            (Gather, "binomial", block, lg, share * all, 0.0),
            (Scatter, "binomial", block, lg, share * all, 0.0),
            (ReduceScatter, "halving", block, lg, share * all, share * all),
            (ReduceScatter, "pairwise", block, p - 1.0, share * all, share * all),
            (Alltoall, "bruck", block, lg, lg * all / 2.0, 0.0),
        ] {
            let formula = latencies * ALPHA + bytes * BETA + reduced * GAMMA;
            assert_near(
                price(textbook(), ranks, kind, name, len),
                formula,
                1e-6,
                (kind, name, ranks),
            );
        }
    }
}

#[test]
fn ranks_share_rails_and_switches_share_uplinks() {
    let bandwidth_only = |rails, oversubscription| {
        let free = Link {
            latency: 0.0,
            gap: 0.0,
            bandwidth: f64::INFINITY,
            core_bandwidth: f64::INFINITY,
        };
        Cluster {
            host: free,
            network: Link { bandwidth: 1.0, ..free },
            reduce_bandwidth: f64::INFINITY,
            ranks_per_host: 4,
            hosts_per_switch: 2,
            rails,
            oversubscription,
            ..textbook()
        }
    };
    let time =
        |name, rails, ratio| price(bandwidth_only(rails, ratio), 16, Kind::Allreduce, name, 1600);
    // Of doubling's four rounds, one is between the hosts of a switch and one between switches.
    assert_near(time("doubling", 1, 1.0), 2.0 * 4.0 * 1600.0, 1e-9, "one rail");
    assert_near(time("doubling", 2, 1.0), 4.0 * 1600.0, 1e-9, "two rails");
    assert_near(time("doubling", 1, 3.0), (1.0 + 3.0) * 4.0 * 1600.0, 1e-9, "oversubscribed");
    assert_near(time("two-level", 1, 1.0), 2.0 * 1600.0, 1e-9, "leaders");
    assert_near(time("ring", 1, 3.0), 30.0 * 100.0, 1e-9, "ring");
}

#[test]
fn the_pacemakers_and_a_sample_of_rounds_give_nearly_the_price_of_all() {
    let cluster = Cluster { ranks_per_host: 4, ..Cluster::default() };
    let mut wrong = Vec::new();
    for ranks in [8, 23, 64] {
        let chooser = chooser(cluster, ranks);
        let simulator = Simulator {
            cluster: &cluster,
            hosts: &chooser.hosts,
            mapped: false,
            is_one_way: false,
        };
        for &kind in Kind::ALL {
            for named in algorithms::of(kind).iter().filter(|it| it.algorithm.suits(&chooser.hosts))
            {
                for len in if kind == Kind::Barrier { [0, 0] } else { [64, 1 << 20] } {
                    let cut = chooser.cut(named, 1);
                    let (mut shape, mut all) = (Shape::first(&chooser.hosts, 0, len, cut), 0.0);
                    loop {
                        for round in 0..named.algorithm.rounds(&shape) {
                            let on = |rank| simulator.round(named.algorithm, &shape, round, rank);
                            all += (0..ranks).step_by(4).map(on).fold(0.0, f64::max);
                        }
                        if !shape.next_slice(cut.slice) {
                            break;
                        }
                    }
                    let price = simulator.price(named.algorithm, len, cut);
                    if (price / all - 1.0).abs() > 0.25 {
                        wrong.push((kind, named.name, ranks, len, price / all));
                    }
                }
            }
        }
    }
    assert_eq!(wrong, []);
}

#[test]
fn the_choice_is_the_fastest_that_is_not_left_out() {
    for ranks in [1, 2, 6, 24] {
        let chooser = chooser(Cluster::default(), ranks);
        for &kind in Kind::ALL.iter().filter(|kind| !kind.has_private_counts()) {
            for (len, is_ordered) in [(8, false), (8, true), (4 << 20, false), (4 << 20, true)] {
                let question =
                    Question { is_ordered: is_ordered && kind.reduces(), ..question(kind, len) };
                let mut candidates = chooser.candidates(question);
                candidates.retain(|candidate| candidate.left_out.is_none());
                let chosen =
                    candidates.iter().find(|it| it.name == chooser.choice(question).0).unwrap();
                assert!(candidates.iter().all(|it| it.nanoseconds >= chosen.nanoseconds * 0.999));
            }
        }
    }
}

#[test]
fn a_rule_wins_within_its_sizes_unless_it_would_break_the_order() {
    let tuning =
        Tuning::default().algorithms("allreduce:double-tree:1k-4k,allgather:ring:64-").unwrap();
    let chooser = Chooser::new(Cluster::default(), Hosts::new([0; 8]), tuning);
    let is_ruled = |question| chooser.choice(question).1.is_some();
    assert_eq!(
        [1023, 1024, 4096, 4097].map(|len| is_ruled(question(Kind::Allreduce, len))),
        [false, true, true, false]
    );
    assert_eq!(chooser.choice(question(Kind::Allreduce, 1024)).0, "double-tree");
    assert!(!is_ruled(Question { is_ordered: true, ..question(Kind::Allreduce, 1024) }));
    assert_eq!([7, 8].map(|len| is_ruled(question(Kind::Allgather, len))), [false, true]);
}

#[test]
fn a_description_is_read_as_people_type_it() {
    let clean: Cluster =
        "ranks_per_host = 4\nlatency = 1500ns\nbandwidth = 25GB/s\noversubscription = 1.5"
            .parse()
            .unwrap();
    assert_eq!(
        (clean.ranks_per_host, clean.network.latency, clean.network.bandwidth),
        (4, 1500.0, 25.0)
    );
    for text in [
        "\u{feff}# ours\r\nVersion=1\r\n Ranks-Per-Host : 4 \r\n\r\nLATENCY=1.5 US # one way\r\nbandwidth=200 Gb/s\r\noversubscription = 3:2",
        "ranks per host\t=\t4\rlatency = \"1.5µs\"\rbandwidth = 200gbps\roversubscription: 1.5:1\r",
        "ranks_per_host=4\nlatency=1.5e-3ms\nbandwidth=200Gbit/s\noversubscription=1.5\n",
    ] {
        assert_eq!(text.parse(), Ok(clean), "{text:?}");
    }
}

#[test]
fn a_mistake_gets_its_line_and_its_cause() {
    for (line, cause) in [
        ("latency", "NAME = VALUE"),
        ("latancy = 2us", "the names are version, ranks_per_host"),
        ("latency = 2", "with a unit"),
        ("latency = -2us", "with a unit"),
        ("latency = infs", "with a unit"),
        ("bandwidth = 0GB/s", "above zero"),
        ("bandwidth = 25gb/s", "25GB/s or 200Gbit/s"),
        ("ranks_per_host = 0", "whole number"),
        ("ranks_per_host = 2.5", "whole number"),
        ("oversubscription = 1:0", "ratio"),
        ("oversubscription = 0.5", "ratio"),
        ("rails = 4", "already set on line 2"),
        ("version = 2", "reads version 1"),
    ] {
        let error =
            format!("# ours\r\nrails = 2\n{line}\n").parse::<Cluster>().unwrap_err().to_string();
        assert!(error.starts_with("line 3: ") && error.contains(cause), "{error}");
    }
}
