//! What the ranks of a collective have to agree on, beside its kept samples.

use weftlink_transport::fuzz::kept::Kept;

use crate::fuzz::DECODERS;
use crate::{Call, DataType, Kind, Op, Tuning, algorithms};

#[test]
fn they_are_as_kept() {
    // The version is the engine's.
    let kept = Kept::new(env!("CARGO_MANIFEST_DIR"), 1);
    kept.seeds(DECODERS, &["a fingerprint"]);
    let reducing =
        |data_type, op| Call::new(Kind::Allreduce, 5).reducing(data_type, op).fingerprint();
    for &data_type in DataType::ALL {
        kept.value(&format!("a sum of {data_type:?}"), reducing(data_type, Op::Sum));
    }
    for &op in Op::ALL {
        kept.value(&format!("a reduction by {op:?}"), reducing(DataType::I32, op));
    }
    // An order to an offload server names an algorithm by its place.
    for &kind in Kind::ALL {
        let names = Vec::from_iter(algorithms::of(kind).iter().map(|it| it.name));
        kept.value(&format!("the algorithms of {}", kind.name()), names);
    }
    let tuning = Tuning::default().algorithms("allreduce:ring:64k-1M").unwrap();
    kept.value("a tuning's digest", tuning.digest());
}
