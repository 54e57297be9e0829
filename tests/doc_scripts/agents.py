SCRIPT = ["About seven hours.", "Toget 08:25 er forsinket.", "Spor 4.", "Yes, 899 is right."]
