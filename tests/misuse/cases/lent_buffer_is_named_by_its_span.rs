use weftlink::rpc::{Readable, Writable};

// A bound brings the methods of a sealed trait into scope. What they give must not pass for a buffer.
#[cfg(misuse)]
fn dangling(mut buffer: impl Writable) -> impl Writable + 'static {
    buffer.span_mut()
}

#[cfg(misuse)]
fn dangling_input(data: impl Readable) -> impl Readable + 'static {
    data.span()
}

fn main() {
    fn lend(_: impl Readable + 'static, _: impl Writable + 'static) {}
    lend(vec![0u8], vec![0u8]);
}
