"""Runs models in ONNX Runtime for test_onnx.py, under an older interpreter that does not have fastpg.

Each request on stdin is a pickled (path, inputs). Each reply is the outputs by name, or the text of an error.
"""

import pickle
import sys

import onnxruntime

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
options.log_severity_level = 4
while sys.stdin.buffer.peek(1):
    path, inputs = pickle.load(sys.stdin.buffer)
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        reply = dict(zip(names, session.run(None, inputs), strict=True))
    except Exception as error:  # ONNX Runtime's errors have no common base class
        reply = str(error)
    pickle.dump(reply, sys.stdout.buffer)
    sys.stdout.buffer.flush()
