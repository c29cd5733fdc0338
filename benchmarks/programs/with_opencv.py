"""Common image operations on OpenCV's UMat. Prints a hash of each result. Takes the height."""

import hashlib
import sys

import cv2
import numpy as np

height = int(sys.argv[1])
width = height * 16 // 9
noise = np.random.default_rng(0).integers(256, size=(height // 8, width // 8, 3), dtype=np.uint8)
colour = cv2.UMat(np.kron(noise, np.ones((8, 8, 1), np.uint8)))
turn = cv2.getRotationMatrix2D((width / 2, height / 2), 30, 1)
for _ in range(3):
    grey = cv2.cvtColor(colour, cv2.COLOR_BGR2GRAY)
    blurred = cv2.GaussianBlur(grey, (7, 7), 1.5)
    dx, dy = (cv2.Sobel(blurred, cv2.CV_32F, *order) for order in ((1, 0), (0, 1)))
    results = {
        "hsv": cv2.cvtColor(colour, cv2.COLOR_BGR2HSV),
        "magnitude": cv2.magnitude(dx, dy),
        "resize": cv2.resize(colour, (width * 2 // 3, height * 2 // 3)),
        "warp": cv2.warpAffine(colour, turn, (width, height)),
        "threshold": cv2.threshold(blurred, 128, 255, cv2.THRESH_BINARY)[1],
        "median": cv2.medianBlur(grey, 3),
        "dilate": cv2.dilate(grey, np.ones((5, 5), np.uint8)),
        "bilateral": cv2.bilateralFilter(grey, 5, 30, 3),
        "equalize": cv2.equalizeHist(grey),
        "blend": cv2.addWeighted(grey, 0.3, blurred, 0.7, 0),
        "transpose": cv2.transpose(grey),
        "flip": cv2.flip(colour, 1),
        "pyramid": cv2.pyrDown(grey),
        "integral": cv2.integral(grey),
    }
for name, result in results.items():
    print(name, hashlib.sha256(result.get()).hexdigest()[:16])
