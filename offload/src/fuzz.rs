//! What an offload server reads from its clients, for fuzzing.

use weftlink_collectives::{Blocks, Call, DataType, Kind, Op, Order};
use weftlink_transport::fuzz::Decoder;

use crate::wire::{Roster, read_hello, read_order, write_hello, write_order};

pub const DECODERS: &[Decoder] =
    &[Decoder::new(("services", "a message to an offload server"), seeds, message)];

pub(crate) fn an_order() -> Order {
    let call = Call::new(Kind::ReduceScatterVarying, 99).reducing(DataType::F32, Op::Max);
    let blocks = ([Blocks::at(&[5, 3], &[10, 0]).unwrap(), Blocks::default()], 4);
    Order { number: 7, call, algorithm: 1, segment: 1 << 17, blocks }
}

fn seeds() -> Vec<Vec<u8>> {
    vec![write_hello(1), write_order(&an_order(), [b"source", b"target"])]
}

fn message(bytes: &[u8]) -> bool {
    let is_set_up = read_hello(bytes).is_ok() | Roster::from_bytes(bytes).is_ok();
    let Ok((order, terms)) = read_order(bytes) else { return is_set_up };
    assert_eq!(read_order(&write_order(&order, terms)).unwrap(), (order, terms));
    true
}

weftlink_transport::sample_in_tests!(DECODERS);
