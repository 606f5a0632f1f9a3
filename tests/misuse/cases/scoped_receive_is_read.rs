fn main() -> weftlink::Result<()> {
    let world = weftlink::init()?;
    let mut buffer = [0u8; 8];
    world.scope(|scope| {
        std::mem::forget(scope.recv(&mut buffer, 0, 0)?);
        #[cfg(misuse)]
        dbg!(buffer.first());
        Ok(())
    })?;
    dbg!(buffer.first());
    Ok(())
}
