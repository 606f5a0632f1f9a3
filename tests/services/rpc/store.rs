//! The example of a key-value store.

#[path = "../../../examples/key_value.rs"]
#[expect(dead_code, reason = "its `main` is not called")]
mod example;

use crate::harness::{Fabric, block_on};

#[test]
fn the_example_gets_back_what_it_has_put() {
    Fabric::for_each(|fabric| {
        let read = block_on(async {
            let server = example::serve(fabric.server(), crate::harness::ANY_PORT).unwrap();
            example::use_store(fabric.client(), &server.address().to_string()).await.unwrap()
        });
        assert_eq!(read, example::TASKS);
    });
}
