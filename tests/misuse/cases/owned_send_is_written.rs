fn main() -> weftlink::Result<()> {
    let world = weftlink::init()?;
    let mut buffer = vec![0u8; 8];
    let request = world.start_send(buffer, 0, 0);
    #[cfg(misuse)]
    buffer.fill(1);
    let (result, mut buffer) = request.wait();
    buffer.fill(1);
    result
}
