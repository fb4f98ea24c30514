-1 'v1|user age:-0.83 income:-0.53 |offer price:0.60 hour:0.16 |title lamp cheap
-1 'v2|user age:-0.68 income:0.47 |offer price:-0.77 hour:-0.22 |title shoes lamp
1 'v3|user age:0.17 income:0.48 |offer price:0.91 hour:-0.43 |title sale watch
