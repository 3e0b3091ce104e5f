//! Decoded pixels, and views of them that are turned without being moved.

use image::metadata::Orientation;

/// The channels of a pixel, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PixelFormat {
    Rgb,
    Bgr,
    Grey,
}

impl PixelFormat {
    pub fn channels(self) -> usize {
        if self == Self::Grey { 1 } else { 3 }
    }

    /// The channel of a grey or RGB pixel that gives this format's `channel`.
    pub(super) fn source(self, channel: usize, channels: usize) -> usize {
        (if self == Self::Bgr { 2 - channel } else { channel }).min(channels - 1)
    }
}

/// Rows of 8-bit pixels. A decoder's result is grey or RGB.
pub struct Raster {
    pub size: [usize; 2],
    pub channels: usize,
    pub samples: Vec<u8>,
}

/// Pixel `[y, x]` starts at `origin + y * strides[0] + x * strides[1]`.
#[derive(Clone, Copy)]
pub struct Grid<'a> {
    pub samples: &'a [u8],
    pub channels: usize,
    pub origin: isize,
    pub strides: [isize; 2],
}

impl<'a> Grid<'a> {
    pub fn pixel(&self, y: usize, x: usize) -> &'a [u8] {
        let at = self.origin + y as isize * self.strides[0] + x as isize * self.strides[1];
        &self.samples[at as usize..][..self.channels]
    }

    pub fn transposed(self) -> Self {
        Self { strides: [self.strides[1], self.strides[0]], ..self }
    }
}

/// Whether the stored rows and the stored columns are read backwards, and whether the two then change places.
fn steps_of(orientation: Orientation) -> ([bool; 2], bool) {
    let tag = orientation.to_exif();
    ([matches!(tag, 3 | 4 | 6 | 7), matches!(tag, 2 | 3 | 7 | 8)], tag > 4)
}

pub fn turned([height, width]: [usize; 2], orientation: Orientation) -> [usize; 2] {
    if steps_of(orientation).1 { [width, height] } else { [height, width] }
}

impl Raster {
    pub fn grid(&self, orientation: Orientation) -> Grid<'_> {
        let strides = [(self.size[1] * self.channels) as isize, self.channels as isize];
        let mut grid = Grid { samples: &self.samples, channels: self.channels, origin: 0, strides };
        let (backwards, is_transposed) = steps_of(orientation);
        for axis in (0..2).filter(|&axis| backwards[axis]) {
            grid.origin += (self.size[axis] - 1) as isize * strides[axis];
            grid.strides[axis] = -strides[axis];
        }
        if is_transposed { grid.transposed() } else { grid }
    }

    /// Changes each pixel in place, to as many channels or fewer.
    pub fn map<const FROM: usize, const TO: usize>(&mut self, change: impl Fn([u8; FROM]) -> [u8; TO]) {
        assert!(self.channels == FROM && TO <= FROM);
        let pixels = self.samples.len() / FROM;
        for index in 0..pixels {
            let pixel = change(self.samples.as_chunks().0[index]);
            self.samples.as_chunks_mut().0[index] = pixel;
        }
        self.samples.truncate(pixels * TO);
        self.samples.shrink_to_fit();
        self.channels = TO;
    }

    /// ITU-R 601 luma, rounded as Pillow does.
    pub fn make_grey(&mut self) {
        if self.channels == 3 {
            self.map(|pixel: [u8; 3]| {
                let [red, green, blue] = pixel.map(u32::from);
                [((19595 * red + 38470 * green + 7471 * blue + (1 << 15)) >> 16) as u8]
            });
        }
    }

    pub fn into_samples(mut self, orientation: Orientation, format: PixelFormat) -> Vec<u8> {
        match format {
            PixelFormat::Grey => self.make_grey(),
            PixelFormat::Bgr if self.channels == 3 => self.map(|[red, green, blue]| [blue, green, red]),
            _ => {}
        }
        if orientation == Orientation::NoTransforms && self.channels == format.channels() {
            return self.samples;
        }
        let (grid, [height, width]) = (self.grid(orientation), turned(self.size, orientation));
        let mut samples = Vec::with_capacity(height * width * format.channels());
        for y in 0..height {
            for x in 0..width {
                samples.extend(grid.pixel(y, x).iter().cycle().take(format.channels()));
            }
        }
        samples
    }
}
