//! What the manual's Rust blocks take for granted, and checks of what they have done.

use std::io::{Read, Write};
use std::time::Duration;

use weftlink::rpc::{Config, Method, RunOn, Service};
use weftlink::{Builder, Collective, Communicator, Error, Op};

use unix_backend::Unix;

#[rustfmt::skip]
mod unix_backend;

type Outcome = Result<(), Box<dyn std::error::Error>>;

fn main() -> Outcome {
    let Some(function) = std::env::args().nth(1) else { return Ok(readme::run()?) };
    match function.as_str() {
        // functions
        _ => unreachable!(),
    }?;
    println!("passed");
    Ok(())
}

mod readme {
    // block: README.md

    pub fn run() -> weftlink::Result<()> {
        main()
    }
}

fn block_on(future: impl Future<Output = Outcome>) -> Outcome {
    tokio::runtime::Builder::new_current_thread().build()?.block_on(future)
}

fn messages() -> Outcome {
    let world = weftlink::init()?;
    // block: guide.md#messages
    assert_eq!(halo, [[2.0, 0.0, 1.0][rank]; 8]);
    Ok(())
}

fn windows() -> Outcome {
    let world = weftlink::init()?;
    // block: guide.md#windows
    assert_eq!(all, [0, 1, 2]);
    Ok(())
}

fn awaiting() -> Outcome {
    let world = weftlink::init()?;
    block_on(async {
        // block: guide.md#threads-and-async
        assert_eq!(sums, [2; 4]);
        Ok(())
    })
}

fn conformance() -> Outcome {
    // block: backends.md#4-test-it
    Ok(())
}

fn register() -> Outcome {
    // block: backends.md#5-register-it
    assert_eq!(world.backend(1 - world.rank())?, "unix");
    Ok(world.barrier()?)
}

fn forms() -> Outcome {
    let world = weftlink::init()?;
    // block: collectives.md#naming-a-call
    assert_eq!(step.output()?, [4.0; 1000]);
    Ok(())
}

fn experts() -> Outcome {
    let world = weftlink::init()?;
    let tokens = vec![bf16::ONE; 2 * 7168];
    let (choices, weights) = (Vec::from_iter((0..256).step_by(16)), vec![0.125; 16]);
    let (mut rows, mut output) = (tokens.repeat(2 * 8), tokens.clone());
    let apply = |_, rows: &mut [bf16]| rows.iter_mut().for_each(|value| *value += bf16::ONE);
    // block: experts.md
    assert!(output.iter().all(|value| value.to_f32() == 2.0));
    Ok(())
}

fn recovery() -> Outcome {
    let mut world = weftlink::init()?;
    // Rank 0 waits for a rank that lives, so only `abort` frees it.
    let solve = |world: &Communicator| match (world.size(), world.rank()) {
        (4, 2) => std::process::abort(),
        (4, 0) => world.recv(&mut [0u8], 1, 0).map(drop),
        _ => world.barrier(),
    };
    // block: faults.md#recovery
    assert_eq!(world.size(), 3);
    Ok(())
}

fn deadlock() -> Outcome {
    let world = weftlink::init()?;
    world.barrier()?;
    println!("waiting");
    world.recv(&mut [0u8], 1 - world.rank(), 0)?;
    Ok(())
}

fn gpu() -> Outcome {
    let world = weftlink::init()?;
    let is_receiver = world.rank() == 1;
    let receives = Vec::from_iter(
        (0..2).filter(|_| is_receiver).map(|from| world.start_recv(vec![0f32; 16], from, 7)),
    );
    // block: gpu.md#from-rust
    for receive in receives {
        assert_eq!(receive.wait().1, [2.0; 16]);
    }
    Ok(())
}

fn kv_cache() -> Outcome {
    let world = weftlink::init()?;
    // block: kv-cache.md
    let (mut ticket, request_id) = (agent.ticket().to_bytes(), 17);
    world.broadcast(&mut ticket, 1)?;
    if world.rank() == 0 {
        let compute = |layer| pool.write(layer, 20, &[layer as u8; 32 << 10]).unwrap();
        // block: kv-cache.md/2
    } else {
        // block: kv-cache.md/3
        let mut page = [0; 32 << 10];
        pool.read(31, 2, &mut page)?;
        assert_eq!(page, [31; 32 << 10]);
    }
    Ok(world.barrier()?)
}

fn locks() -> Outcome {
    struct Storage;
    impl Storage {
        fn write(&self, token: u64, _rows: &()) -> Outcome {
            assert!(token > 0);
            Ok(())
        }
    }
    let (storage, rows) = (Storage, ());
    // block: locks.md/2
    assert!(locks.try_lock("table/7", &Options::new())?.is_some());
    Ok(())
}

fn offload() -> Outcome {
    let world = weftlink::init()?;
    let (input, output, compute) = (vec![world.rank() as u32; 2], vec![9; 2], || {});
    // block: offload.md/2
    assert_eq!(output, [0, 1]);
    Ok(())
}

fn resharding() -> Outcome {
    let world = weftlink::init()?;
    // block: resharding.md
    assert_eq!(output, vec![4.0; if world.rank() < 8 { 0 } else { 64 * 8 }]);
    Ok(())
}

fn rpc() -> Outcome {
    // block: rpc.md
    Ok(())
}

fn lending() -> Outcome {
    // block: rpc.md#large-arguments
    let server = Builder::new().rpc_server("127.0.0.1:0", service, &Config::new())?;
    let client = Builder::new().rpc_client(&server.address().to_string())?;
    let (input, mut output) = ([[0u8; 8192], [1; 8192]].concat(), vec![0u8; 4096]);
    // block: rpc.md#large-arguments/2
    assert_eq!(output, [1; 4096]);
    Ok(())
}

fn under_tokio() -> Outcome {
    async fn database(key: String) -> u64 {
        tokio::spawn(async move { key.len() as u64 }).await.unwrap()
    }
    block_on(async {
        // block: rpc.md#under-tokio
        assert_eq!(value, 6);
        Ok(())
    })
}

fn streams() -> Outcome {
    let world = weftlink::init()?;
    if world.rank() == 0 {
        // block: sockets.md#streams-in-rust
        assert_eq!(text, "hello");
    } else {
        while !std::fs::read_to_string("/proc/net/tcp")?.contains(&format!(":{:04X} ", 7000)) {
            std::thread::sleep(Duration::from_millis(10));
        }
        // block: sockets.md#streams-in-rust/2
    }
    Ok(world.barrier()?)
}
