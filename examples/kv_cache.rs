//! A decode worker gets a prompt's KV cache from two prefill workers, each of which has half of the
//! heads. The three processes share no job: the first starts the others, and hands them its ticket.
//!
//! ```sh
//! cargo run --release --example kv_cache
//! ```

use std::error::Error;
use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use weftlink::kv::{Event, Layout, Order, Pages, Ticket};
use weftlink::{Builder, Reach};

const LAYERS: usize = 8;
const HEADS: usize = 8;
const TOKENS: usize = 16;
/// The bytes of one head in one plane of a page: 128 values of bf16 for each token.
const HEAD_BYTES: usize = TOKENS * 256;

/// What a scheduler would say of a request: its number, and its pages at both ends.
const REQUEST: u64 = 17;
const PREFILL_PAGES: [u32; 4] = [2, 3, 4, 9];
const DECODE_PAGES: [u32; 4] = [11, 12, 13, 0];

/// Tells a prefill worker its first head.
const FIRST_HEAD: &str = "KV_CACHE_FIRST_HEAD";

fn layout(heads: std::ops::Range<usize>) -> Layout {
    let layout = Layout::new(LAYERS, 16, 2 * heads.len() * HEAD_BYTES);
    layout.planes(2).heads(heads, HEADS).tokens(TOKENS, Order::HeadsFirst)
}

/// Stands in for attention: the keys and the values of some heads, for one page of the prompt.
fn compute(layer: usize, place: usize, heads: std::ops::Range<usize>) -> Vec<u8> {
    let plane = heads.flat_map(|head| [(layer * 32 + place * HEADS + head) as u8; HEAD_BYTES]);
    Vec::from_iter(plane).repeat(2)
}

fn prefill(first_head: usize) -> Result<(), Box<dyn Error>> {
    let mut ticket = [0; Ticket::BYTES];
    std::io::stdin().read_exact(&mut ticket)?;
    let heads = first_head..first_head + HEADS / 2;
    let agent = Builder::new().kv_agent(Reach::ThisHost)?;
    let pool = agent.allocate("cache", &layout(heads.clone()))?;
    let decoder = agent.connect(&Ticket::from_bytes(&ticket)?)?;

    let pages = Pages::new(&pool, &PREFILL_PAGES, "cache", &DECODE_PAGES);
    let transfer = decoder.push(&pages.notify(REQUEST).layer_by_layer())?;
    for layer in 0..LAYERS {
        for (place, page) in PREFILL_PAGES.into_iter().enumerate() {
            pool.write(layer, page, &compute(layer, place, heads.clone()))?;
        }
        // This layer travels while the next is computed.
        transfer.release_layers(layer + 1)?;
    }
    Ok(transfer.wait()?)
}

fn decode(worker: impl Fn() -> Command) -> Result<(), Box<dyn Error>> {
    let agent = Builder::new().kv_agent(Reach::ThisHost)?;
    let pool = agent.allocate("cache", &layout(0..HEADS))?;
    let mut workers = Vec::new();
    for first_head in [0, HEADS / 2] {
        let mut child =
            worker().env(FIRST_HEAD, first_head.to_string()).stdin(Stdio::piped()).spawn()?;
        child.stdin.take().ok_or("it has no stdin")?.write_all(&agent.ticket().to_bytes())?;
        workers.push(child);
    }

    let mut missing = workers.len();
    while missing > 0 {
        match agent.next_event(Duration::from_secs(60))?.ok_or("no prefill worker has come")? {
            Event::Notified(notification) if notification.tag == REQUEST => {
                notification.result?;
                missing -= 1;
            }
            _ => {}
        }
    }
    let mut bytes = vec![0; 2 * HEADS * HEAD_BYTES];
    for layer in 0..LAYERS {
        for (place, page) in DECODE_PAGES.into_iter().enumerate() {
            pool.read(layer, page, &mut bytes)?;
            assert!(
                bytes == compute(layer, place, 0..HEADS),
                "page {page} of layer {layer} is wrong"
            );
        }
    }
    for mut worker in workers {
        worker.wait()?.success().then_some(()).ok_or("a prefill worker has failed")?;
    }
    println!("request {REQUEST} has all {HEADS} heads of {LAYERS} layers");
    Ok(())
}

/// `worker` runs this program again.
pub(crate) fn run(worker: impl Fn() -> Command) -> Result<(), Box<dyn Error>> {
    match std::env::var(FIRST_HEAD) {
        Ok(first_head) => prefill(first_head.parse()?),
        Err(_) => decode(worker),
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let program = std::env::current_exe()?;
    run(|| Command::new(&program))
}
