//! What a plan is made from, for fuzzing. No plan crosses the wire, but its call's fingerprint does.

use weftlink_transport::fuzz::{Decoder, Input};

use crate::{
    Call, Chooser, Cluster, DataType, Hosts, Kind, Op, Question, Tuning, algorithms, verifier,
};

pub const DECODERS: &[Decoder] = &[
    Decoder::new(("plans", "a fingerprint"), call_seeds, fingerprint),
    Decoder::new(("plans", "the plan of a call"), call_seeds, plan).within(16 << 20),
    Decoder::new(("plans", "tuning rules"), rule_seeds, rules).within(256 << 10),
    Decoder::new(("plans", "a described cluster"), cluster_seeds, cluster).within(256 << 10),
];

weftlink_transport::sample_in_tests!(DECODERS);

const MAX_RANKS: usize = 16;

/// A fingerprint, the number of ranks, a seed, and each rank's host.
fn call_seeds() -> Vec<Vec<u8>> {
    let seed = |&kind: &Kind| {
        let call = Call::new(kind, 5).rooted_at(kind.has_root().into());
        let call = if kind.reduces() { call.reducing(DataType::F32, Op::Max) } else { call };
        [&call.fingerprint().to_le_bytes()[..], &[3, 0], &[0, 0, 1, 1]].concat()
    };
    Kind::ALL.iter().map(seed).collect()
}

fn fingerprint(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let Some(call) = Call::from_fingerprint(input.u64()) else { return false };
    assert_eq!(Call::from_fingerprint(call.fingerprint()), Some(call));
    assert!(call.to_string().contains(call.kind.name()));
    let lens = call.bytes(call.root, 1 + input.u64() as usize / 2);
    assert!(lens.ok().is_none_or(|(input, output)| input.max(output) <= isize::MAX as usize));
    true
}

/// Has the verifier prove the call's plan, with few elements in very short segments.
fn plan(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let Some(Call { kind, root, count, reduction, .. }) = Call::from_fingerprint(input.u64())
    else {
        return false;
    };
    let (ranks, seed) = (1 + usize::from(input.byte()) % MAX_RANKS, input.byte());
    let hosts = Hosts::new((0..ranks).map(|_| input.byte()));
    let named = &algorithms::of(kind)[input.index(algorithms::of(kind).len()).unwrap_or(0)];
    if !named.algorithm.suits(&hosts) {
        return false;
    }
    let element = reduction.element().max(1);
    let case = verifier::Case {
        kind,
        hosts,
        root: if kind.has_root() { root % ranks } else { 0 },
        count: if kind == Kind::Barrier { 0 } else { count % 64 },
        element,
        segment: element * input.choice([3, 1, 2, 16]),
        in_place: (0..ranks).map(|_| input.flags::<1>()[0]).collect(),
        seed: seed.into(),
    };
    assert_eq!(verifier::verify(named.algorithm, &case), Ok(()), "{}: {case:?}", named.name);
    true
}

fn rule_seeds() -> Vec<Vec<u8>> {
    vec![
        b"allreduce:ring:64k-1M, broadcast:binomial".into(),
        b"All-Reduce = halving doubling : 1.5KiB..;\r\nalltoallv:pairwise".into(),
    ]
}

fn rules(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let Ok(tuning) = Tuning::default().algorithms(&text) else { return false };
    for &kind in Kind::ALL {
        assert!(tuning.asked_for(kind, 64 << 10).all(|place| place < kind.algorithms().count()));
    }
    assert_eq!(Tuning::default().algorithms(&format!(" ;{text}\n")).ok(), Some(tuning));
    true
}

fn cluster_seeds() -> Vec<Vec<u8>> {
    vec![
        b"version = 1\nranks_per_host = 2\nlatency = 1.5us # or so\nbandwidth = 200Gbit/s".into(),
        b"ranks_per_host=3\r\noversubscription=3:1\nrails=2\nhosts_per_switch=1\ngap=0".into(),
        b"host_bandwidth: '25GiB/s'\nturn=2ms\nranks_per_core=2\ncopy_bandwidth=unlimited".into(),
    ]
}

/// Whatever is accepted must give times that can be compared.
fn cluster(bytes: &[u8]) -> bool {
    let Ok(cluster) = String::from_utf8_lossy(bytes).parse::<Cluster>() else { return false };
    let chooser = Chooser::new(cluster, cluster.hosts(6), Tuning::default());
    let (kind, len) = (Kind::ALL[bytes.len() % Kind::ALL.len()], [0, 8, 1 << 20][bytes.len() % 3]);
    for candidate in chooser.candidates(Question { kind, len, is_ordered: false, is_mapped: true })
    {
        assert!((0.0..f64::INFINITY).contains(&candidate.nanoseconds), "{candidate:?}");
    }
    true
}
